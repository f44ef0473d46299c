# yaml-language-server: $schema=config.schema.json
# nanoGPT writes one ckpt.pt again and again. Run `ckpteval watch` beside it, and each rewrite
# becomes a step of the curve. First copy nanogpt_build.py into its folder, beside model.py.
output: results

checkpoints:
  - path: nanoGPT/out*/ckpt.pt
    model:
      factory: nanoGPT/nanogpt_build.py:build
      tokenizer: openai-community/gpt2

tasks:
  validation:
    type: perplexity
    data: data/validation.txt
  trainer:
    type: logged # best_val_loss

primary: validation/loss
