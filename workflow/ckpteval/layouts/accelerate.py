"""Folders written by Accelerate's `save_state`."""

from collections.abc import Collection

from ckpteval.layouts.base import Candidate, Contents, Incomplete
from ckpteval.layouts.naming import series
from ckpteval.layouts.tensor_files import require_whole
from ckpteval.layouts.weight_sets import weights_of

_LAST = "random_states_0.pkl"
_TRAINER_FILES = {"trainer_state.json", "training_args.bin"}


class Accelerate:
    def recognise(self, name: str, file_names: Collection[str] | None) -> bool:
        if file_names is None or not _TRAINER_FILES.isdisjoint(file_names):
            return False
        return not {_LAST, "optimizer.bin", "scheduler.bin"}.isdisjoint(file_names)

    def inspect(self, candidate: Candidate, earlier: Candidate | None) -> Contents:
        contents = weights_of(candidate)
        if _LAST not in candidate.files:
            # A plain loop may call its optimizer's file the same.
            by_accelerate = series(candidate.path) == "checkpoint_0"
            if not (by_accelerate or (earlier and _LAST in earlier.files)):
                return contents.model_copy(update={"proved": False})
            raise Incomplete(f"Accelerate has not written {_LAST}, its last file")
        require_whole(f"{candidate.folder}/{_LAST}")
        return contents.model_copy(update={"proved": True})
