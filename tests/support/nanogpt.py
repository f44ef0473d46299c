"""A model with the interface of nanoGPT's model.py: all logits only where it is given targets."""

from dataclasses import dataclass

import torch


@dataclass
class GPTConfig:
    block_size: int = 24
    vocab_size: int = 320
    n_layer: int = 1
    n_head: int = 2
    n_embd: int = 16
    bias: bool = True
    causal: bool = True


class GPT(torch.nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config, width = config, config.n_embd
        self.transformer = torch.nn.ModuleDict(
            {
                "wte": torch.nn.Embedding(config.vocab_size, width),
                "wpe": torch.nn.Embedding(config.block_size, width),
                "h": torch.nn.TransformerEncoderLayer(width, config.n_head, 32, batch_first=True),
            }
        )
        self.lm_head = torch.nn.Linear(width, config.vocab_size, bias=False)
        self.lm_head.weight = self.transformer.wte.weight

    def forward(self, idx, targets=None):
        length = idx.shape[1]
        x = self.transformer.wte(idx) + self.transformer.wpe(torch.arange(length))
        mask = torch.ones(length, length, dtype=torch.bool).triu(1) if self.config.causal else None
        x = self.transformer.h(x, mask)
        if targets is None:
            return self.lm_head(x[:, [-1]]), None
        logits = self.lm_head(x)
        return logits, torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())
