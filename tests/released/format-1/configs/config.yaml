checkpoints:
- path: runs/a
  tasks:
  - text
  - answer
  - quiz
  - write
- path: runs/b
  tasks:
  - probe
tasks:
  text:
    type: perplexity
    data: text.jsonl
  answer:
    data: rows.jsonl
    prompt: q
    type: completion
    target: a
  quiz:
    data: rows.jsonl
    prompt: q
    type: multiple_choice
    choices: options
    answer: gold
  write:
    data: rows.jsonl
    prompt: q
    type: generation
    target: a
    max_new_tokens: 4
    metrics:
    - chrf
    - wer
  probe:
    type: python
    function: probe.py:evaluate
    options: {}
primary: text/loss
