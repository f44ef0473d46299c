"""A hand-written loop with every source of randomness. As a program, it is one rank of two."""

import json
import random
import sys
from pathlib import Path

import numpy as np
import torch

from ckpteval.training import Checkpointer, Console


class Loop:
    def __init__(self, folder="runs/a", seed=0, width=4, wrap=lambda model: model, **options):
        for seed_with in (random.seed, np.random.seed, torch.manual_seed):
            seed_with(seed)
        layers = torch.nn.Linear(2, width), torch.nn.BatchNorm1d(width), torch.nn.Dropout()
        self.models = {
            "body": wrap(torch.nn.Sequential(*layers)),
            "head": wrap(torch.nn.Linear(width, 1)),
        }
        self.weights = [w for model in self.models.values() for w in model.parameters()]
        self.optimizer = torch.optim.AdamW(self.weights, lr=0.1)
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(self.optimizer, lambda step: 0.9**step)
        self.shuffler = torch.Generator().manual_seed(seed)
        self.run = Checkpointer(
            folder,
            self.models,
            self.optimizer,
            self.scheduler,
            state={"data": self.shuffler},
            **options,
        )

    def step(self, loss_scale=1.0):
        position = (self.run.position or 0) + 8
        x = torch.randn(8, 2, generator=self.shuffler) + random.random() + np.random.normal()
        loss = (self.models["head"](self.models["body"](x)) - position / 100).square().mean()
        self.optimizer.zero_grad()
        (loss * loss_scale).backward()
        self.optimizer.step()
        self.scheduler.step()
        self.run.advance({"loss": loss}, epoch=position / 32, position=position)

    def until(self, step):
        with self.run:
            while self.run.step < step:
                self.step()
        return self

    def follow(self, console):
        while console.poll():
            self.step(console.loss_scale)
        return self

    def values(self):
        return [t.tolist() for model in self.models.values() for t in model.state_dict().values()]


def as_rank():
    torch.distributed.init_process_group("gloo")
    rank, evaluated, seen = torch.distributed.get_rank(), [], {}
    options = {"seed": rank, "wrap": torch.nn.parallel.DistributedDataParallel}
    loop = Loop(**options)
    console = Console(loop.run, 9, evaluate=lambda: evaluated.append(loop.run.step))
    while console.poll():
        seen[loop.run.step] = loop.optimizer.param_groups[0]["lr"]
        loop.step()
    resumed = Loop(resume=True, **options).until(8)
    unbroken = Loop("runs/b", **options)
    unbroken.follow(Console(unbroken.run, 8, control_file="again"))
    same = all(map(torch.equal, resumed.weights, unbroken.weights))
    Path(f"rank{rank}.json").write_text(json.dumps([seen, evaluated, same]))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    sys.exit(as_rank())
