"""The file `latest`, in which DeepSpeed and vall-e name a checkpoint once it is whole."""

import os
from typing import Any

from ckpteval.core.files import names_in, read_if_present, stamp
from ckpteval.layouts.base import Candidate, Incomplete
from ckpteval.layouts.steps import numbers_in


def by_latest(candidate: Candidate, tag_folder: str) -> dict[str, Any]:
    """The fields of `Contents` that follow from it. Raises `Incomplete` if it lags behind."""
    parent, tag = os.path.split(os.path.abspath(tag_folder))
    step = numbers_in(candidate.named_by)[0]
    fields = {
        # A tag without a step is used again and again.
        "may_link": step is not None,
        # vall-e rotates every folder in ckpt/NAME.
        "owns_run_folder": os.path.basename(os.path.dirname(parent)) == "ckpt",
    }
    latest = f"{parent}/latest"
    found = stamp(latest) if os.path.isfile(latest) else None
    if found is None:  # the first save, or a trainer that was told not to write it
        return fields | {"proved": False}
    named = (read_if_present(latest) or b"").decode(errors="replace").strip()
    is_newer = found[1] >= candidate.last_change
    if named == tag:
        return fields | {"proved": step is not None or is_newer}
    # It is empty while it is being written, and a later folder then shows that this one is done.
    own, *others = (
        numbers_in(each)[0] for each in (tag, *([named] if named else names_in(parent)))
    )
    is_passed = own is not None and any(other is not None and other > own for other in others)
    if is_passed or (named and is_newer):
        return fields | {"proved": True}
    raise Incomplete(f'the file "latest" does not name {tag} or a later checkpoint yet')
