"""The small parts of a model (config, tokenizer, run arguments): where they lie, what they hold."""

import json
import os
from functools import lru_cache
from typing import Any

from ckpteval.controller.discovery import list_folder
from ckpteval.controller.hub import local_folder
from ckpteval.controller.run_args import CHECKPOINT_FILES, RUN_FILES, read_run_args
from ckpteval.core.digest import digest, digest_files
from ckpteval.core.errors import UserError
from ckpteval.core.files import Stamp
from ckpteval.core.records import Record
from ckpteval.core.settings import ModelSettings

CONFIG_FILES = frozenset({"config.json", "generation_config.json"})
_VOCABULARIES = frozenset(
    {
        "tokenizer.json",
        "tokenizer.model",
        "tokenizer_config.json",  # all that a byte-level tokenizer saves
        "sentencepiece.bpe.model",
        "spiece.model",
        "tekken.json",
        "vocab.json",
        "vocab.txt",
    }
)
_TEMPLATES = frozenset({"chat_template.jinja", "chat_template.json"})
TOKENIZER_FILES = (
    _VOCABULARIES | _TEMPLATES | {"added_tokens.json", "merges.txt", "special_tokens_map.json"}
)
PART_FILES = CONFIG_FILES | TOKENIZER_FILES | {*RUN_FILES, *CHECKPOINT_FILES}

_NO_EFFECT = {"transformers_version", "_name_or_path", "name_or_path", "use_cache", "is_local"}
ABSENT = "none"


class Parts(Record):
    """What one folder offers."""

    folder: str
    files: dict[str, Stamp]
    digests: dict[str, str]
    """By input name: config, tokenizer and chat_template, run_args."""
    base: str | None = None
    """The model that training started from, where the config names it."""

    def at(self, folder: str) -> "Parts":
        return self.model_copy(update={"folder": folder})

    def stamps(self, names: frozenset[str]) -> dict[str, Stamp]:
        return {f"{self.folder}/{name}": self.files[name] for name in names & self.files.keys()}

    def run_args(self) -> dict[str, Any]:
        name = next(name for name in (*RUN_FILES, *CHECKPOINT_FILES) if name in self.files)
        return read_run_args(f"{self.folder}/{name}")


def parts_among(folder: str, files: dict[str, Stamp]) -> Parts:
    relevant = {name: files[name] for name in sorted(PART_FILES & files.keys())}
    parts = Parts(folder=folder, files=relevant, digests={})
    digests, base = {}, None
    if "config.json" in files:
        config = _settings_in(parts, "config.json")
        base = str(config.get("_name_or_path") or "") or None
        # Decoding ignores the generation config, except for the tokens that end a text.
        ends = _settings_in(parts, "generation_config.json").get("eos_token_id")
        digests["config"] = digest([_without(config, _NO_EFFECT), ends])
    if not _VOCABULARIES.isdisjoint(files):
        settings = _settings_in(parts, "tokenizer_config.json")
        vocabulary = _digests_of(parts, TOKENIZER_FILES - _TEMPLATES - {"tokenizer_config.json"})
        own = _without(settings, {"chat_template", *_NO_EFFECT})
        digests["tokenizer"] = digest([vocabulary, own])
        template = settings.get("chat_template")
        digests["chat_template"] = digest([_digests_of(parts, _TEMPLATES), template])
    if any(name in files for name in (*RUN_FILES, *CHECKPOINT_FILES)):
        try:
            digests["run_args"] = digest(parts.run_args())
        except ValueError as error:
            digests["run_args"] = digest(str(error))
    return parts.model_copy(update={"digests": digests, "base": base})


def parts_in(folder: str) -> Parts | None:
    """None if there is no such folder."""
    try:
        files = list_folder(folder)[0]
        return _remembered(folder, tuple(item for item in files.items() if item[0] in PART_FILES))
    except OSError:
        return None


@lru_cache(maxsize=1024)
def _remembered(folder: str, files: tuple[tuple[str, Stamp], ...]) -> Parts:
    return parts_among(folder, dict(files))


class PartFinder:
    """Decides which folder supplies each part, for the checkpoints of one run."""

    def __init__(self, settings: ModelSettings, run_dir: str) -> None:
        self._run = parts_in(run_dir)
        self._stated = _named(settings.tokenizer, "model.tokenizer", needs="tokenizer")
        self._base = _named(settings.base, "model.base", needs="config")
        self._detected: dict[str, Parts | None] = {}

    def run_offers(self) -> list[str]:
        return sorted(self._run.digests) if self._run else []

    def find(self, own: Parts, from_run: list[str]) -> dict[str, Parts]:
        """The supplier of each input that has one. The run's folder may supply those named."""
        orders = {
            "config": (own, self._base),
            "tokenizer": (
                self._stated,
                own,
                self._run if "tokenizer" in from_run else None,
                self._base,
            ),
            "run_args": (self._run_with_args_file() if "run_args" in from_run else None, own),
        }
        found = {
            name: supplier
            for name, order in orders.items()
            if (supplier := next((p for p in order if p and name in p.digests), None))
        }
        if "tokenizer" not in found and (base := self._detected_base(own.base)):
            found["tokenizer"] = base
        if "tokenizer" in found:
            found["chat_template"] = found["tokenizer"]
        return found

    def _run_with_args_file(self) -> Parts | None:
        """A training_args.bin in the run's folder appears only at the end, so it is not used."""
        return self._run if self._run and not self._run.files.keys().isdisjoint(RUN_FILES) else None

    def _detected_base(self, reference: str | None) -> Parts | None:
        if reference is None or self._base is not None:
            return None
        if reference not in self._detected:
            try:
                self._detected[reference] = _named(reference, "base model", needs="tokenizer")
            except UserError:  # only a guess; the result then fails for want of a tokenizer
                self._detected[reference] = None
        return self._detected[reference]


def _named(reference: str | None, setting: str, needs: str) -> Parts | None:
    if reference is None:
        return None
    parts = parts_in(local_folder(reference, setting, CONFIG_FILES | TOKENIZER_FILES))
    if parts is None or needs not in parts.digests:
        wanted = "config.json" if needs == "config" else "tokenizer files, such as tokenizer.json"
        raise UserError(f"{setting}: {reference} has no {wanted}")
    return parts


def _settings_in(parts: Parts, name: str) -> dict[str, Any]:
    if name not in parts.files:
        return {}
    with open(os.path.join(parts.folder, name), "rb") as file:
        content = file.read()
    try:
        return dict(json.loads(content))
    except (ValueError, TypeError, RecursionError):  # the worker reports it
        return {"unreadable": content.hex()}


def _digests_of(parts: Parts, names: frozenset[str]) -> dict[str, str]:
    return {os.path.basename(path): digest_files([path]) for path in parts.stamps(names)}


def _without(settings: dict[str, Any], keys: set[str]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key not in keys}
