"""The model and the metric of lightning.yaml. `build` may as well return the LightningModule."""

import torch


def build(run_args):
    width = run_args["width"]
    return torch.nn.Sequential(
        torch.nn.Linear(1, width), torch.nn.Tanh(), torch.nn.Linear(width, 1)
    )


@torch.no_grad()
def evaluate(ctx):
    x = torch.linspace(-3, 3, ctx.options["points"], device=ctx.device)[:, None]
    errors = (ctx.model(x) - x.sin()).abs()[:, 0]
    return {"mae": errors, "acc_within_0.1": errors < 0.1}
