"""The state of the global random generators, as data that loads without running code."""

import random
from typing import Any

import numpy as np
import torch


def random_state() -> dict[str, Any]:
    kind, keys, *rest = np.random.get_state()
    state = {
        "python": random.getstate(),
        "numpy": [kind, np.asarray(keys).tolist(), *rest],
        "torch": torch.get_rng_state(),
    }
    uses_cuda = torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
    return state | ({"cuda": torch.cuda.get_rng_state()} if uses_cuda else {})


def set_random_state(state: dict[str, Any]) -> None:
    random.setstate(state["python"])
    np.random.set_state(tuple(state["numpy"]))
    torch.set_rng_state(state["torch"])
    if "cuda" in state and torch.cuda.is_available():
        torch.cuda.set_rng_state(state["cuda"])
