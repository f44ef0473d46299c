"""Checkpoints of `ckpteval.training`."""

from collections.abc import Collection

from pydantic import ValidationError

from ckpteval.formats.manifest import MANIFEST, Manifest
from ckpteval.layouts.base import Candidate, Contents, Incomplete, Layout
from ckpteval.layouts.tensor_files import numbers_among, tokens_among
from ckpteval.layouts.weight_sets import weights_of


class OwnLayout(Layout):
    def recognise_folder(self, name: str, file_names: Collection[str]) -> bool:
        return MANIFEST in file_names

    def inspect(self, candidate: Candidate, earlier: Candidate | None) -> Contents:
        """The folder appears in one rename, but a copy from another machine may be partial."""
        try:
            manifest = Manifest.model_validate(candidate.read_json(MANIFEST))
        except ValidationError:
            raise Incomplete(f"{MANIFEST} is damaged") from None
        for name, size in manifest.files.items():
            if candidate.files.get(name, (0, 0))[0] < size:
                raise Incomplete(f"{name} is missing or cut off")
        known = manifest.model_dump(include={"step", "epoch", "only_trainable", "evaluate"})
        known["logged"] = numbers_among(manifest.metrics)
        known["tokens"] = tokens_among(known["logged"])
        return weights_of(candidate).model_copy(update=known)
