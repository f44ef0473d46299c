"""OLMo-core: RUN/step100/, with the shards in model_and_optim/."""

import re
from collections.abc import Collection
from typing import Any

from ckpteval.formats.arguments import cleaned, without_long_lists
from ckpteval.formats.inert import Damaged, mapping
from ckpteval.layouts.base import Candidate, Contents, Incomplete, Layout
from ckpteval.layouts.distributed import RESTART, inspect_shards
from ckpteval.layouts.tensor_files import numbers_among, read_saved

_MARKER, _CONFIG, _STATE = ".metadata.json", "config.json", "train/rank0.pt"


class OlmoCore(Layout):
    ignored_paths = (r"step\d+-tmp", r"step\d+/train/rank\d+\.pt")

    def recognise_folder(self, name: str, file_names: Collection[str]) -> bool:
        return any(re.fullmatch(r"model_and_optim/.*\.distcp", each) for each in file_names)

    def is_average(self, name: str) -> bool:
        return name.endswith("merged")

    def inspect(self, candidate: Candidate, earlier: Candidate | None) -> Contents:
        contents, index = inspect_shards(candidate, earlier, restart=RESTART)
        if "model.lm_head.norm.weight" not in index.values:
            return contents.model_copy(update={"generic_layout": "distributed"})
        found: dict[str, Any] = {"model_type": "olmo_core"}
        if self.is_average(candidate.path):  # it has only the shards
            return contents.model_copy(update=found)
        if candidate.read(_MARKER) is None:
            raise Incomplete(f"OLMo-core has not written {_MARKER}, which follows the weights")
        candidate.read_json(_MARKER)
        # A callback writes the config after that, in the runs that have the callback.
        found["proved"] = _CONFIG in candidate.files
        if _CONFIG in candidate.files:
            found["run_args"] = arguments = _arguments(candidate.read_json(_CONFIG))
            named = mapping(mapping(arguments.get("dataset")).get("tokenizer")).get("identifier")
            found["tokenizer"] = str(named) if named else None
        elif earlier and _CONFIG in earlier.files:
            raise Incomplete(f"OLMo-core has not written {_CONFIG}, which has the architecture")
        if _STATE in candidate.nested:
            numbers = numbers_among(mapping(read_saved(f"{candidate.folder}/{_STATE}")[0]))
            counters = {"step": "global_step", "tokens": "global_train_tokens_seen"}
            found |= {name: int(numbers[key]) for name, key in counters.items() if key in numbers}
        return contents.model_copy(update=found)


def _arguments(config: dict[str, Any]) -> dict[str, Any]:
    try:
        return cleaned(without_long_lists(config)).values
    except (Damaged, RecursionError) as error:
        raise Incomplete(f"{_CONFIG} cannot be used: {error}") from None
