"""One file written by `torch.save`, perhaps again and again to the same path."""

import os
from collections.abc import Sequence

from ckpteval.controller.inert import Inert, read_torch_file
from ckpteval.controller.layouts.base import Candidate, Contents
from ckpteval.controller.layouts.tensor_files import require_whole

_NOT_WEIGHTS = ("optimizer", "scheduler", "scaler", "rng_state")
_STEP_KEYS = ("global_step", "step", "iter_num", "iteration", "epoch")  # the first that it has


class TorchFile:
    def recognise(self, name: str, file_names: Sequence[str] | None) -> bool:
        is_file = file_names is None
        return is_file and name.endswith((".pt", ".pth")) and not name.startswith(_NOT_WEIGHTS)

    def inspect(self, candidate: Candidate, earlier: Candidate | None) -> Contents:
        require_whole(candidate.path)
        try:
            saved = read_torch_file(candidate.path)
        except Exception:  # a damaged pickle can raise anything; the worker names the damage
            saved = None
        saved = saved.data() if isinstance(saved, Inert) else saved
        numbers = (
            {k: v for k, v in saved.items() if isinstance(v, int | float)}
            if isinstance(saved, dict)
            else {}
        )
        return Contents(
            model_type="hf",
            weights=[os.path.basename(candidate.path)],
            step=next(
                (numbers[key] for key in _STEP_KEYS if isinstance(numbers.get(key), int)), None
            ),
            epoch=numbers.get("epoch"),
            rewritten_in_place=True,
        )

    def is_needed(self, name: str) -> bool:
        return True
