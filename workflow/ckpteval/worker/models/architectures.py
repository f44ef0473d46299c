"""Reading a trainer's saved options, and choosing the transformers class that has their maths."""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from ckpteval.core.errors import UserError, abridged

CONVERT = "set model.convert to the trainer's own converter, or model.factory to build the model"

Rotary = dict[str, Any]
"""transformers' `rope_parameters`."""


@dataclass(frozen=True)
class Architecture:
    config: dict[str, Any] | None
    """transformers' settings, with `model_type`. None if `model.base` has to give them."""
    paired_rotary: bool = False
    """Whether the trainer rotates adjacent rows of a head together."""
    zero_centred_norms: bool = False
    """Whether a norm multiplies by one plus its weight."""


@dataclass(frozen=True)
class Options:
    """A section of a trainer's saved settings. A null value counts as absent."""

    trainer: str
    values: Mapping[str, Any]
    prefix: str = ""

    def __getitem__(self, name: str) -> Any:
        if self.get(name) is None:
            problem = f"the checkpoint does not record {self.trainer}'s {self.prefix}{name}"
            raise UserError(f"{problem}, so its architecture is unknown", CONVERT)
        return self.values[name]

    def get(self, name: str, default: Any = None) -> Any:
        return default if self.values.get(name) is None else self.values[name]

    def section(self, name: str) -> "Options":
        return Options(self.trainer, dict(self[name]), f"{self.prefix}{name}.")

    def require(self, mapped: Mapping[str, Sequence[Any]], *, free: Collection[str] | None) -> None:
        """Refuse each option whose value is not among those listed. None allows it to be absent.

        `free` names the options that may have any value. All others are unknown, and are refused
        if they are set. Pass None where the trainer has too many options to list.
        """
        wrong = [name for name, values in mapped.items() if self.get(name) not in values]
        known = {*mapped, *(self.values if free is None else free)}
        if wrong := wrong + [name for name in self.values if name not in known and self.get(name)]:
            self.refuse(*wrong)

    def refuse(self, *names: str, why: str = "") -> NoReturn:
        values = (abridged(json.dumps(self.get(name)), 80) for name in names)
        stated = ", ".join(f"{self.prefix}{n}={v}" for n, v in zip(names, values, strict=True))
        problem = f"{self.trainer}'s model cannot be mapped onto transformers with {stated}"
        raise UserError(problem, why, CONVERT)


def rotary(theta: float, kind: str = "default", **scaling: Any) -> Rotary:
    return {"rope_type": kind, "rope_theta": float(theta), **scaling}


def llama3_rotary(theta: float, factor: float, low: float, high: float, length: int) -> Rotary:
    factors = {"factor": factor, "low_freq_factor": low, "high_freq_factor": high}
    scaling = {name: float(value) for name, value in factors.items()}
    return rotary(theta, "llama3", original_max_position_embeddings=length, **scaling)


def window_settings(windows: Sequence[int | None]) -> dict[str, Any]:
    """`windows` has, for each layer, how many tokens one attends to with itself, or None."""
    kinds = ["sliding_attention" if window else "full_attention" for window in windows]
    return {"sliding_window": next(filter(None, windows), None), "layer_types": kinds}


def llama_family(
    *, biases: Collection[str], head_norms: bool, windows: Sequence[int | None]
) -> dict[str, Any] | None:
    """Choose among the classes that differ from Llama only in these ways, or return None.

    `biases` names the layers that have one: qkv, out and mlp. `head_norms` says whether each
    query and key head is normalised. The result is `model_type` and the settings for those ways.
    """
    biases, slides = set(biases), any(windows)
    of_qwen = window_settings(windows) | {"use_sliding_window": slides}
    if head_norms:
        fits = biases in (set(), {"qkv", "out"})
        return {"model_type": "qwen3", "attention_bias": bool(biases), **of_qwen} if fits else None
    if biases == {"qkv"}:
        return {"model_type": "qwen2", **of_qwen}
    if not slides:
        own = {"attention_bias": "qkv" in biases, "mlp_bias": "mlp" in biases}
        return {"model_type": "llama", **own}
    if biases:
        return None
    if all(windows):
        return {"model_type": "mistral", "sliding_window": windows[0]}
    return {"model_type": "ministral", **window_settings(windows)}
