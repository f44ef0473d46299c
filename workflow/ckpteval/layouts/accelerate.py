"""Folders written by Accelerate's `save_state`."""

from collections.abc import Collection

from ckpteval.layouts.base import Candidate, Contents, Incomplete, Layout
from ckpteval.layouts.naming import series
from ckpteval.layouts.tensor_files import require_whole
from ckpteval.layouts.weight_sets import weights_of

LAST_FILE = "random_states_0.pkl"
_TRAINER_FILES = {"trainer_state.json", "training_args.bin"}


class Accelerate(Layout):
    def recognise_folder(self, name: str, file_names: Collection[str]) -> bool:
        if not _TRAINER_FILES.isdisjoint(file_names):
            return False
        return not {LAST_FILE, "optimizer.bin", "scheduler.bin"}.isdisjoint(file_names)

    def owns(self, name: str, file_names: Collection[str]) -> bool:
        return LAST_FILE in file_names  # Accelerate saves further models as model_1.safetensors

    def inspect(self, candidate: Candidate, earlier: Candidate | None) -> Contents:
        contents = weights_of(candidate)
        if LAST_FILE not in candidate.files:
            # A plain training loop may also write optimizer.bin, and never writes that file.
            by_accelerate = series(candidate.path) == "checkpoint_0"
            if not (by_accelerate or (earlier and LAST_FILE in earlier.files)):
                return contents.model_copy(update={"proved": False})
            raise Incomplete(f"Accelerate has not written {LAST_FILE}, its last file")
        require_whole(candidate.folder, LAST_FILE)
        return contents.model_copy(update={"proved": True})
