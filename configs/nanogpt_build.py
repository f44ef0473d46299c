"""Builds nanoGPT's model for nanogpt.yaml. It belongs beside nanoGPT's model.py."""

from model import GPT, GPTConfig


def build(run_args):
    names = ("n_layer", "n_head", "n_embd", "block_size", "bias", "vocab_size")
    return GPT(GPTConfig(**{name: run_args[name] for name in names}))
