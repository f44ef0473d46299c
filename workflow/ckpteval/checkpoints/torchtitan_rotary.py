"""Noticing the two ways in which a config gives a torchtitan Llama the wrong rotary positions.

The checkpoint does not record them, and the weights fit in both cases, so only the config tells.
"""

import contextlib
import os
import re
from collections.abc import Mapping
from typing import Any

from ckpteval.checkpoints.parts import Parts
from ckpteval.core.files import read_json_object
from ckpteval.core.s3 import is_remote
from ckpteval.core.stamp_cache import cached_by_stamp

_config_at = cached_by_stamp(64)(read_json_object)


def lacks_scaling(parts: Parts | None) -> bool:
    """The Hub's configs for Llama 3 and 3.2 have torchtitan's shapes and theta, but not this."""
    config = llama_config(parts)
    stated = config.get("rope_parameters") or config.get("rope_scaling")
    rotary = config | (stated if isinstance(stated, dict) else {})
    scaling = rotary.get("rope_type"), rotary.get("factor")
    return rotary.get("rope_theta") == 500_000 and scaling != ("llama3", 8)


def renames_queries(rules: Mapping[str, str | None]) -> bool:
    """Whether `model.rename` takes torchtitan's query weights for transformers'."""
    names = [f"layers.0.attention.{each}.weight" for each in ("wq", "qkv_linear.wq")]
    with contextlib.suppress(re.error, IndexError):  # the job reports those
        for pattern, replacement in rules.items():
            names = [re.sub(pattern, replacement or "", name) for name in names]
    return any(".q_proj." in name for name in names)


def llama_config(parts: Parts | None) -> dict[str, Any]:
    """Return nothing for any other model, or if reading it would be a request to a bucket."""
    if parts is None or is_remote(parts.folder):
        return {}
    config = _config_at(os.path.join(parts.folder, "config.json"))
    return config if config.get("model_type") == "llama" else {}
