"""LitGPT: RUN/step-00000100/lit_model.pth, beside the files that describe the model."""

from collections.abc import Collection
from contextlib import suppress
from typing import Any

from ckpteval.formats.arguments import Arguments, cleaned
from ckpteval.formats.inert import Damaged, mapping, parse_yaml
from ckpteval.layouts.base import Candidate, Contents, Incomplete
from ckpteval.layouts.single_file import SingleFile
from ckpteval.layouts.steps import numbers_in
from ckpteval.layouts.tensor_files import numbers_among, read_saved

MODEL_CONFIG = "model_config"
"""The run argument that holds the architecture."""

_CONFIG, _HYPERPARAMETERS = "model_config.yaml", "hyperparameters.yaml"


class LitGPT(SingleFile):
    def recognise_file(self, name: str) -> bool:
        return name == "lit_model.pth"

    def owns_folder(self, name: str, file_names: Collection[str]) -> bool:
        return name == "final" or _CONFIG in file_names

    def inspect(self, candidate: Candidate, earlier: Candidate | None) -> Contents:
        contents = super().inspect(candidate, earlier)
        saved = mapping(read_saved(candidate.path)[0])
        if _CONFIG not in candidate.files:
            by_trainer = "step_count" in saved or _HYPERPARAMETERS in candidate.files
            is_old = "lit_config.json" in candidate.files
            if by_trainer and not is_old and candidate.named_by != candidate.path:
                raise Incomplete(f"LitGPT has not written {_CONFIG}, its last file")
            return contents.model_copy(update={"generic_layout": "single_file"})
        text = candidate.read(_CONFIG) or b""
        # Part of a YAML file is valid too. The keys are sorted, so this line comes last.
        if "vocab_size" not in (config := _settings(text).values) or not text.endswith(b"\n"):
            raise Incomplete(f"{_CONFIG} is cut off: it must end with the line for vocab_size")
        given, has_secrets = _settings(candidate.read(_HYPERPARAMETERS) or b"")
        arguments = given | {MODEL_CONFIG: config}
        step = numbers_among(saved).get("step_count")  # iter_num counts micro-batches
        found = {
            "model_type": "litgpt",
            "run_args": arguments,
            "private_files": [_HYPERPARAMETERS] * has_secrets,
            "step": None if step is None else int(step),
            "tokens": _tokens(saved, arguments),
            "proved": not _may_be_the_tokenizers(candidate),
            "may_link": numbers_in(candidate.named_by)[0] is not None,  # final/ may be rewritten
        }
        return contents.model_copy(update=found)


def _may_be_the_tokenizers(candidate: Candidate) -> bool:
    """LitGPT copies in the configs of the tokenizer's model, then the tokenizer, then its own."""
    files = candidate.files
    is_last = "tokenizer_config.json" in files and files[_CONFIG][1] >= candidate.last_change
    return "config.json" in files and not is_last


def _settings(text: bytes) -> Arguments:
    with suppress(Damaged):
        return cleaned(parse_yaml(text))
    return Arguments({}, had_secrets=True)  # nothing shows that it has none


def _tokens(saved: dict[str, Any], arguments: dict[str, Any]) -> int | None:
    """Count as LitGPT's pretraining does. The batches of fine-tuning vary in length."""
    train = numbers_among(arguments.get("train"))
    numbers = numbers_among(saved) | numbers_among(arguments) | train
    length = train.get("max_seq_length") or numbers_among(arguments[MODEL_CONFIG]).get("block_size")
    try:
        samples = numbers["iter_num"] * train["micro_batch_size"]  # of one rank
        if "devices" in numbers and numbers["devices"] > 0:
            ranks = numbers["devices"] * numbers.get("num_nodes", 1)
        else:  # with `devices: auto`, the number of ranks follows from the global batch
            ranks = numbers["step_count"] * train["global_batch_size"] / samples
    except (KeyError, ZeroDivisionError):
        return None
    is_known = length and "train_dataloader" in saved and ranks == int(ranks)
    return int(samples * ranks) * int(length or 0) if is_known else None
