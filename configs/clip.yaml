# yaml-language-server: $schema=config.schema.json
# Graphcore's CLIP_epoch_N.pt. For Hugging Face CLIPModel checkpoints, leave `model` out.
output: results

checkpoints:
  - path: output/ckpt
    model:
      tokenizer: bpe_simple_vocab_16e6.txt.gz # from github.com/openai/CLIP

tasks:
  zero_shot:
    type: zero_shot
    data: labels.tsv
    columns: [file, label]
    image: "images/{{ file }}"
    label: label
    classes: classes.txt
    templates: templates.txt
  retrieval:
    type: retrieval
    data: captions.tsv
    columns: [file, caption]
    image: "images/{{ file }}"
    caption: "{{ caption }}"

primary: zero_shot/acc
