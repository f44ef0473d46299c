# The jobs' environment under `snakemake --sdm conda`. ckpteval itself need not be installed in it.
channels:
  - conda-forge
dependencies:
  - python=3.11
  - accelerate>=1.1
  - ftfy>=6
  - jinja2>=3.1.6
  - numpy>=1.26
  - peft>=0.18
  - pillow>=10
  - pydantic>=2.10
  - python-xxhash>=3
  - pytorch>=2.6
  - rapidfuzz>=3
  - sacrebleu>=2.4
  - safetensors>=0.4.3
  - sentencepiece>=0.2
  - tiktoken>=0.7
  - transformers>=5
