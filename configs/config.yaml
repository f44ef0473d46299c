# yaml-language-server: $schema=config.schema.json
# The demo: `make demo` trains these runs to add two numbers, then evaluates them on unseen sums.
output: results

checkpoints:
  - runs/demo/*/checkpoint-*

tasks:
  train:
    type: perplexity
    data: data/demo/train.csv
  answer:
    type: completion
    data: data/demo/sums.jsonl
    prompt: "{{ a }} + {{ b }} ="
    target: "{{ sum }}"
  quiz:
    type: multiple_choice
    data: data/demo/sums.jsonl
    prompt: "{{ a }} + {{ b }} ="
    choices: choices
    answer: gold
  write:
    type: generation
    data: data/demo/sums.jsonl
    prompt: "{{ a }} + {{ b }} ="
    target: "{{ sum }}"
    max_new_tokens: 4
  weights:
    type: python
    function: configs/weight_norm.py:evaluate

primary: write/exact_match

# For each job. On Slurm, this is also the place for your site's settings.
resources:
  runtime: 60 # minutes
  # gpu: 2          # the default is one, where there is any
  # mem_mb: 64000   # the default is enough for the weights, and 16000 at least
  # gpu_model: a100
  # slurm_partition: gpu
  # slurm_account: my-lab
  # qos: normal
