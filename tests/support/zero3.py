"""The files of DeepSpeed's ZeRO-3, without DeepSpeed. The slow tests use the real one too."""

import math

import torch
import torch.nn.functional as F


def save_as_zero3(weights, folder, ranks):
    folder.mkdir(parents=True, exist_ok=True)
    names = list(weights)
    groups = [names[: len(names) // 2], names[len(names) // 2 :]]

    def slice_of(name, rank):
        share = math.ceil(weights[name].numel() / ranks)
        own = weights[name].flatten()[rank * share : (rank + 1) * share].float()
        return F.pad(own, (0, share - len(own)))

    for rank in range(ranks):
        model = {"module": {name: torch.empty(0) for name in names}, "buffer_names": []}
        model["param_shapes"] = [{name: weights[name].shape for name in group} for group in groups]
        model |= {"dp_world_size": ranks, "mp_world_size": 1, "global_steps": 1}
        torch.save(model, folder / f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt")
        flat = [torch.cat([slice_of(name, rank) for name in group]) for group in groups]
        state = {"optimizer_state_dict": {"zero_stage": 3, "fp32_flat_groups": flat}}
        torch.save(state, folder / f"zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")
