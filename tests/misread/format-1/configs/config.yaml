checkpoints:
- path: plain
  settle: 0
  tasks: weight
- path: own
  settle: 0
  tasks: files
- path: both
  settle: 0
  tasks: answer
- path: ends
  settle: 0
  tasks:
  - answer
  - write
- path: lora
  settle: 0
  tasks: answer
tasks:
  weight:
    type: python
    function: probe.py:weight
  files:
    type: python
    function: probe.py:files
  answer:
    type: completion
    data: rows.jsonl
    prompt: q
    target: a
  write:
    type: generation
    max_new_tokens: 2
    data: rows.jsonl
    prompt: q
    target: a
