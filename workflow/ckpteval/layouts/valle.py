"""vall-e's own engine: ckpt/NAME/TAG/state.sft, beside the file `latest`."""

from collections.abc import Collection

from ckpteval.formats.inert import Damaged
from ckpteval.layouts.base import Candidate, Contents, Layout
from ckpteval.layouts.deepspeed import by_latest
from ckpteval.layouts.single_file import describe
from ckpteval.layouts.tensor_files import read_saved, require_whole

_STATES = ("state.sft", "state.pth")


class VallE(Layout):
    def recognise_folder(self, name: str, file_names: Collection[str]) -> bool:
        return any(state in file_names for state in _STATES)

    def inspect(self, candidate: Candidate, earlier: Candidate | None) -> Contents:
        name = next(state for state in _STATES if state in candidate.files)
        saved, rest = read_saved(f"{candidate.folder}/{name}")
        require_whole(candidate.folder, *candidate.files.keys() & {"optimizer.pth"})
        try:
            contents = describe(saved, [name])
        except Damaged:
            contents = Contents(weights=[name])
        return contents.model_copy(update=by_latest(candidate, candidate.folder) | {"rest": rest})
