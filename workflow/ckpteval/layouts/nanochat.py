"""nanochat: RUN/model_000100.pt, beside meta_000100.json. Its model needs a factory."""

import os
import re
from contextlib import suppress

from ckpteval.formats.arguments import cleaned
from ckpteval.formats.inert import Damaged, mapping
from ckpteval.layouts.base import Candidate, Contents, Incomplete
from ckpteval.layouts.single_file import SingleFile
from ckpteval.layouts.tensor_files import numbers_among, read_saved

_FILE = re.compile(r"model_(\d{6,})\.pt")
_ARGUMENTS = ("model_config", "user_config", "max_seq_len", "total_batch_size")


class Nanochat(SingleFile):
    def recognise_file(self, name: str) -> bool:
        return bool(_FILE.fullmatch(name))

    def inspect(self, candidate: Candidate, earlier: Candidate | None) -> Contents:
        contents = super().inspect(candidate, earlier)
        names = map(str, mapping(read_saved(candidate.path)[0]))
        if not any(name.endswith("transformer.h.0.attn.c_q.weight") for name in names):
            return contents.model_copy(update={"generic_layout": "single_file"})
        name = _FILE.sub(r"meta_\1.json", os.path.basename(candidate.path))
        if candidate.read(name) is None:
            raise Incomplete(f"nanochat has not written {name}, which describes the model")
        meta, arguments = candidate.read_json(name), {}
        with suppress(Damaged):
            arguments = cleaned({key: meta[key] for key in _ARGUMENTS if key in meta}).values
        numbers = numbers_among(meta)
        step, batch = numbers.get("step"), numbers.get("total_batch_size")
        found = {
            "run_args": arguments,
            "tokens": None if step is None or batch is None else int(step * batch),
            "logged": {key: value for key, value in numbers.items() if key.startswith("val_")},
        }
        return contents.model_copy(update=found)
