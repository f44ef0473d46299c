# yaml-language-server: $schema=config.schema.json
# LoRA or other PEFT adapters, saved by the Hugging Face Trainer or by save_pretrained.
# The base model is the one that adapter_config.json names, and is loaded once for each job.
output: results

checkpoints:
  - path: runs/*/checkpoint-*
    # model: {base: models/my-base}   # where the base now lies elsewhere

tasks:
  answers:
    type: completion
    data: data/questions.csv
    prompt: "Question: {{ question }}\nAnswer:"
    target: "{{ answer }}"
  trainer:
    type: logged

primary: answers/loss
