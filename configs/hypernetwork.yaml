# yaml-language-server: $schema=config.schema.json
# A hypernetwork that turns a document into a LoRA, saved as doc-to-lora saves its own: Trainer
# folders with a bare pytorch_model.bin, and the run's args.yaml. Only its own code can run it.
output: results

checkpoints:
  - path: train_outputs/runs/*/checkpoint*/pytorch_model.bin
    results_in_run: true # also RUN/eval-results-<step>/
    model:
      factory: configs/hypernetwork.py:build

tasks:
  teacher_forced:
    type: python
    function: configs/hypernetwork.py:teacher_forced
    options: { data: data/documents.jsonl } # {"document", "question", "answer"} on each line
    depends_on: data/documents.jsonl
  generative:
    type: python
    function: configs/hypernetwork.py:generative
    options: { data: data/documents.jsonl, max_new_tokens: 16 }
    depends_on: data/documents.jsonl

primary: generative/f1
