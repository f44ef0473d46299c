"""mistral-finetune: RUN/checkpoints/checkpoint_000100/consolidated/."""

from collections.abc import Collection
from pathlib import Path

from ckpteval.core.files import read_if_present
from ckpteval.layouts.base import Candidate, Contents, Incomplete, Layout, parse_json
from ckpteval.layouts.steps import numbers_in
from ckpteval.layouts.tensor_files import numbers_among, require_whole

MERGED = ("consolidated.safetensors", "consolidated.00.pth")
ADAPTER = "lora.safetensors"

LONE_ADAPTER = (
    f"{ADAPTER} is how mistral-finetune saves an adapter, which needs params.json and the "
    "tokenizer beside it, in checkpoint_N/consolidated/"
)

_LOGGED = {"train": ("loss", "lr"), "eval": ("eval_loss", "perplexity")}


class MistralFinetune(Layout):
    model_folders = ("consolidated", "tmp.consolidated")

    def recognise_folder(self, name: str, file_names: Collection[str]) -> bool:
        if "config.json" in file_names:
            return False
        is_model = "params.json" in file_names and not {ADAPTER, *MERGED}.isdisjoint(file_names)
        return is_model or name in self.model_folders

    def inspect(self, candidate: Candidate, earlier: Candidate | None) -> Contents:
        if Path(candidate.path).name == "tmp.consolidated":
            raise Incomplete("the trainer has not renamed tmp.consolidated yet")
        # Only the file's name marks an adapter: params.json mentions LoRA in merged models too.
        name = next((each for each in (*MERGED, ADAPTER) if each in candidate.files), None)
        if name is None or "params.json" not in candidate.files:
            raise Incomplete("mistral-finetune's weights file or its params.json is missing")
        require_whole(candidate.folder, name)
        candidate.read_json("params.json")
        return Contents(model_type="mistral", weights=[name], logged=_logged(candidate))


def _logged(candidate: Candidate) -> dict[str, float]:
    """Read the step's metrics from the run's logs, which the trainer writes before it saves."""
    step, logged = numbers_in(candidate.named_by)[0], dict[str, float]()
    for kind, names in _LOGGED.items():
        log = Path(candidate.named_by).absolute().parent.parent / f"metrics.{kind}.jsonl"
        for line in (read_if_present(log) or b"").splitlines():
            numbers = numbers_among(parse_json(line)) if f"{step},".encode() in line else {}
            if numbers.get("step") == step:
                logged |= {name: numbers[name] for name in names if name in numbers}
    return logged
