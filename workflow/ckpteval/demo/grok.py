"""A grokking demo with `ckpteval.training`: a transformer generalises long after it overfits."""

import math
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from ckpteval.tasks.equations import END, VOCABULARY, equations
from ckpteval.training import Checkpointer, Console

# These have openai/grok's names, from which the pipeline rebuilds the model and its data.
ARGS: dict[str, Any] = {
    "math_operator": "-",
    "train_data_pct": 42,
    "n_layers": 1,
    "n_heads": 4,
    "d_model": 128,
    "max_context_len": 8,
    "non_linearity": "relu",
    "batchsize": 512,
    "max_lr": 1.5e-3,
    "weight_decay": 1.0,
    "warmup_steps": 10,
    "random_seed": 0,
}
_SCORED = 2  # the answer, and the token that closes it
_LOG_EVERY = 250


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.attn_heads: Any = nn.ModuleList(
            nn.ModuleDict({f"W{x}": nn.Linear(width, width // heads, bias=False) for x in "qkv"})
            for _ in range(heads)
        )
        self.Wo = nn.Linear(width, width, bias=False)

    def forward(self, x: torch.Tensor, last: int) -> torch.Tensor:
        def projected(name: str, inputs: torch.Tensor) -> torch.Tensor:
            weight = torch.cat([head[name].weight for head in self.attn_heads])
            return torch.unflatten(inputs @ weight.T, 2, (len(self.attn_heads), -1)).transpose(1, 2)

        query, key, value = projected("Wq", x[:, -last:]), projected("Wk", x), projected("Wv", x)
        mask = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool, device=x.device).tril()[-last:]
        mixed = F.scaled_dot_product_attention(query, key, value, mask)
        output: torch.Tensor = self.Wo(mixed.transpose(1, 2).flatten(2))
        return output


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.self_attn, self.self_attn_norm = Attention(width, heads), nn.LayerNorm(width)
        up, down = nn.Linear(width, 4 * width, bias=False), nn.Linear(4 * width, width, bias=False)
        self.ffn = nn.ModuleDict({"ffn": nn.Sequential(up, nn.ReLU(), down)})
        self.ffn_norm = nn.LayerNorm(width)

    def forward(self, x: torch.Tensor, last: int) -> torch.Tensor:
        """Map (batch, tokens, width) to the outputs at the last `last` positions only."""
        x = self.self_attn_norm(x[:, -last:] + self.self_attn(x, last))
        output: torch.Tensor = self.ffn_norm(x + self.ffn["ffn"](x))
        return output


class Transformer(nn.Module):
    position_encoding: torch.Tensor

    def __init__(self, width: int, heads: int, layers: int, window: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(len(VOCABULARY), width)
        angles = torch.arange(window)[:, None] / 10000 ** (torch.arange(0, width, 2) / width)
        self.register_buffer(
            "position_encoding", torch.stack([angles.sin(), angles.cos()], 2).flatten(1)
        )
        blocks = nn.ModuleList(Block(width, heads) for _ in range(layers))
        self.decoder: Any = nn.ModuleDict({"blocks": blocks})
        self.linear = nn.Linear(width, len(VOCABULARY), bias=False)

    def forward(self, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        x = self.embedding(rows[:, :-1]) + self.position_encoding[: rows.shape[1] - 1]
        for block in self.decoder["blocks"]:
            x = block(x, _SCORED if block is self.decoder["blocks"][-1] else x.shape[1])
        logits, targets = self.linear(x), rows[:, -_SCORED:]
        accuracy = (logits.argmax(2) == targets).all(1).float().mean()
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten()), accuracy


def train(folder: Path, steps: int, save_every: int, keep: int | None, resume: bool) -> None:
    torch.manual_seed(ARGS["random_seed"])
    device = "cuda" if torch.cuda.is_available() else "cpu"
    ids = {word: i for i, word in enumerate(VOCABULARY)}
    texts = (
        f"{END} {question} {answer} {END}" for question, answer in equations(ARGS["math_operator"])
    )
    rows = torch.tensor([[ids[word] for word in text.split()] for text in texts], device=device)
    seen, unseen = rows.tensor_split([round(len(rows) * (ARGS["train_data_pct"] / 100))])
    sizes = (ARGS[name] for name in ("d_model", "n_heads", "n_layers", "max_context_len"))
    model = Transformer(*sizes).to(device)
    optimizer = torch.optim.AdamW(
        model.parameters(), ARGS["max_lr"], betas=(0.9, 0.98), weight_decay=ARGS["weight_decay"]
    )
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min(1, (step + 1) / ARGS["warmup_steps"])
    )

    def validate() -> dict[str, torch.Tensor]:
        return dict(zip(("val_loss", "val_acc"), model(unseen), strict=True))

    run = Checkpointer(
        folder,
        model,
        optimizer,
        scheduler,
        args=ARGS,
        save_every=save_every,
        keep=keep,
        resume=resume,
    )
    console = Console(run, steps, evaluate=validate)
    print(f"Training {folder} up to step {steps}. Type a command, such as help.", flush=True)
    while console.poll():
        loss, accuracy = model(seen[torch.randint(len(seen), [ARGS["batchsize"]])])
        optimizer.zero_grad()
        (loss * console.loss_scale).backward()
        optimizer.step()
        scheduler.step()
        epoch = (run.step + 1) * ARGS["batchsize"] / len(seen)
        run.advance({"loss": loss, "acc": accuracy}, epoch=math.floor(epoch))
        if run.step % _LOG_EVERY == 0:
            with torch.no_grad():
                validation = validate()["val_acc"]
            scores = f"{accuracy:.0%} in training, {validation:.0%} in validation"
            print(f"step {run.step}: accuracy {scores}", flush=True)
