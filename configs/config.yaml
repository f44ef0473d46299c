# yaml-language-server: $schema=config.schema.json
# The demo. `make demo` trains two tiny models to add numbers, one with a high learning rate and one
# with a low one. The losses fall and the accuracies rise in both runs, and lr-high learns faster.
output: results

checkpoints:
  - runs/demo/*/checkpoint-*

tasks:
  train: # the loss on the sums that the models were trained on
    type: perplexity
    data: data/demo/train.csv
  answer: # the loss of the right answer to 80 sums that they have not seen
    type: completion
    data: data/demo/sums.jsonl
    prompt: "{{ a }} + {{ b }} ="
    target: "{{ sum }}"
  quiz: # the same sums, with four answers to choose from
    type: multiple_choice
    data: data/demo/sums.jsonl
    prompt: "{{ a }} + {{ b }} ="
    choices: choices
    answer: gold
  write: # the same sums, where the model writes the answer itself
    type: generation
    data: data/demo/sums.jsonl
    prompt: "{{ a }} + {{ b }} ="
    target: "{{ sum }}"
    max_new_tokens: 4
  weights: # a metric of your own
    type: python
    function: configs/weight_norm.py:evaluate
    higher_is_better: false

primary: write/exact_match # decides which checkpoint is the best

# For each job. On Slurm, this is also the place for your site's settings.
resources:
  runtime: 60 # minutes
  # gpu: 2          # the default is one, where there is any
  # mem_mb: 64000   # the default is enough for the weights, and 16000 at least
  # gpu_model: a100
  # slurm_partition: gpu
  # slurm_account: my-lab
  # qos: normal
