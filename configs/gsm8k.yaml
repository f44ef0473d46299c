# yaml-language-server: $schema=config.schema.json
# GSM8K as lm-evaluation-harness's "strict-match" scores it: five worked examples, greedy decoding,
# and the number after "#### ", whatever its thousands separators.
# The files are test.jsonl and train.jsonl of github.com/openai/grade-school-math.
output: results

checkpoints:
  - runs/*/checkpoint-*

tasks:
  gsm8k:
    type: generation
    data: data/gsm8k/test.jsonl # or {hub: openai/gsm8k, name: main, split: test}
    prompt: "Question: {{ question }}\nAnswer:"
    target: "{{ answer }}"
    fewshot: { count: 5, data: data/gsm8k/train.jsonl, sampler: random }
    max_new_tokens: 256
    # Not the default blank line, which a worked answer may contain.
    stop: ["Question:", "</s>", "<|im_end|>"]
    extract: '#### (-?[0-9.,]+)'
    normalize: [number]

primary: gsm8k/exact_match
