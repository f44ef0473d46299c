# The jobs' environment under `snakemake --sdm conda`. ckpteval itself need not be installed in it.
channels:
  - conda-forge
dependencies:
  - python=3.11
  - accelerate>=1.3
  - ftfy>=6
  - jinja2>=3.1.6
  - numpy>=2.4.5
  - peft>=0.18
  - pillow>=10
  - protobuf  # transformers needs it for a SentencePiece tokenizer
  - psutil>=5.9
  - pydantic>=2.11.4
  - python-xxhash>=3
  - pytorch>=2.6
  - pyyaml>=6.0.3
  - rapidfuzz>=3
  - requests>=2.32.2
  - sacrebleu>=2.4
  - safetensors>=0.4.3
  - scipy>=1.15  # for `ckpteval race`
  - sentencepiece>=0.2
  - tiktoken>=0.7
  - transformers>=5
