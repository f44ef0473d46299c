# yaml-language-server: $schema=config.schema.json
# Two pretraining runs with different batch sizes. docs/pretraining.md explains each key, and
# `ckpteval demo pretraining DIR` makes runs and data for it.
x_axis: tokens

checkpoints:
  - path: runs/small-batch # its trainer counts the tokens
  - path: runs/large-batch-* # a folder for each job
    run: large-batch
    tokens_per_step: "{{ per_device_train_batch_size * 64 }}"
    average: {last: 3}

tasks:
  val:
    type: perplexity
    data: {tokens: data/val.bin, dtype: uint16}
    max_length: 64
  domains:
    type: perplexity
    data: data/val/*/*.jsonl.zst
    by: _folder
  prose: &spelling
    type: multiple_choice
    data: data/prose_words.jsonl
    prompt: "{{ before }}"
    choices: choices
    answer: gold
    metrics: [answer_bpb]
  code:
    <<: *spelling
    data: data/code_words.jsonl
  core:
    type: composite
    of:
      prose/acc: {chance: 0.25}
      code/acc: {chance: 0.25}

primary: val/loss
