# Relative paths start at the working directory. `ckpteval check` shows what would run, and
# `ckpteval schema` lists every key.
output: results

checkpoints:
  - path: $path
    # run: main                      # if these folders are the jobs of one resumed run
    # select: {every: 1000}          # or steps, min, max, latest, log_spaced
    # model:
    #   base: EleutherAI/pythia-70m  # an adapter's base, or the architecture of bare weights
    #   tokenizer: path/or/hub-id
    #   factory: model.py:build      # build(run_args) returns your own torch.nn.Module

tasks:
  # The numbers that the trainer saved with each checkpoint.
  trainer: {type: logged}

  # Your own function.
  weights: {type: python, function: "configs/evaluate.py:evaluate"}

  # For language models. Put your validation text in the sample's place.
  ${text}text: {type: perplexity, data: data/sample.txt}

  # For runs of openai/grok.
  ${arithmetic}arithmetic: {type: arithmetic}

  # quiz:
  #   type: multiple_choice
  #   data: data/quiz.csv
  #   prompt: "Question: {{ question }}\nAnswer:"
  #   choices: ["{{ A }}", "{{ B }}", "{{ C }}", "{{ D }}"]
  #   answer: answer                 # an index, a letter or the choice's text

  # harness: {type: lm_eval, tasks: [hellaswag, arc_easy]}

# The metric by which a checkpoint is the best.
$primary

# For each job. On Slurm, this is also the place for your site's settings.
resources:
  runtime: 60 # minutes
  # gpu: 2          # the default is one, where there is any
  # mem_mb: 64000   # the default is enough for the weights, and 16000 at least
  # gpu_model: a100
  # slurm_partition: gpu
  # slurm_account: my-lab
  # qos: normal

# wandb: {project: my-project}
