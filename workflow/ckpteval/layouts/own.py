"""Checkpoints of `ckpteval.training`."""

from collections.abc import Collection

from pydantic import ValidationError

from ckpteval.formats.manifest import MANIFEST, Manifest
from ckpteval.layouts.base import Candidate, Contents, Incomplete
from ckpteval.layouts.tensor_files import numbers_among
from ckpteval.layouts.weight_sets import weights_of


class OwnLayout:
    def recognise(self, name: str, file_names: Collection[str] | None) -> bool:
        return file_names is not None and MANIFEST in file_names

    def inspect(self, candidate: Candidate, earlier: Candidate | None) -> Contents:
        """They appear in one rename, but one may be on its way here from another machine."""
        try:
            manifest = Manifest.model_validate(candidate.read_json(MANIFEST))
        except ValidationError:
            raise Incomplete(f"{MANIFEST} is damaged") from None
        for name, size in manifest.files.items():
            if candidate.files.get(name, (0, 0))[0] < size:
                raise Incomplete(f"{name} is missing or cut off")
        known = manifest.model_dump(include={"step", "epoch", "only_trainable", "evaluate"})
        return weights_of(candidate).model_copy(
            update=known | {"logged": numbers_among(manifest.metrics)}
        )
