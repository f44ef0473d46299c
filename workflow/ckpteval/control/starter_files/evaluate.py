"""A metric of your own. `ctx` also has model, tokenizer, device, run_args, step and output_dir."""

from typing import Any


def evaluate(ctx: Any) -> dict[str, float]:
    weights = (tensor for tensor in ctx.state_dict.values() if tensor.is_floating_point())
    return {"norm": sum(float(weight.float().norm()) ** 2 for weight in weights) ** 0.5}
