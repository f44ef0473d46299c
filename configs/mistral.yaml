# yaml-language-server: $schema=config.schema.json
# Runs of mistral-finetune, LoRA-only or merged. The base is the model_id_or_path of args.yaml.
output: results

checkpoints:
  - runs/*/checkpoints/checkpoint_*

tasks:
  instruct:
    type: completion
    data: data/eval_instruct.jsonl
    messages: messages
  pretrain:
    type: perplexity
    data: data/eval_pretrain.jsonl
  trainer:
    type: logged

primary: instruct/loss
