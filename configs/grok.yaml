# yaml-language-server: $schema=config.schema.json
# Runs of openai/grok, at 32 log-spaced epochs. Each equation's loss and accuracy are kept:
#   ckpteval export configs/grok.yaml --run RUN --task validation --metric acc acc.npz
output: results

checkpoints:
  - path: runs
    select: { by: epoch, log_spaced: { count: 32 } }

tasks:
  validation: { type: arithmetic }
  train: { type: arithmetic, split: train }

primary: validation/acc
