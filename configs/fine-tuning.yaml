# yaml-language-server: $schema=config.schema.json
# A LoRA fine-tune of a chat model on GSM8K. docs/fine-tuning.md goes through it.
checkpoints:
  - path: runs/*/checkpoint-*
    start: base # the model before training is step 0
    # model: {server: vllm}

tasks:
  chat:
    type: completion
    data: data/held_out.jsonl
    messages: messages

  gsm8k:
    type: generation
    data: data/test.jsonl
    limit: 4
    prompt: "{{ question }}"
    target: "{{ answer.split('####')[-1] }}"
    chat: true
    stop: []
    max_new_tokens: 96
    temperature: 0.7
    samples: 4
    metrics: [math, pass@1, pass@4, maj@4]
    by: "{{ 'long' if answer.count('\\n') > 2 else 'short' }}"

  relevance:
    type: generation
    data: data/test.jsonl
    limit: 4
    prompt: "{{ question }}"
    chat: true
    stop: []
    max_new_tokens: 64
    scorer: configs/uses_numbers.py:score
    judge:
      model: HuggingFaceTB/SmolLM2-135M-Instruct
      prompt: |-
        Question: {{ question }}
        Reply: {{ output }}

        Is the reply about the question? Answer yes or no.
      max_tokens: 8
      extract: '(?i)\b(yes|no)\b'
      grades: { "yes": 1, "no": 0 }

primary: chat/loss
