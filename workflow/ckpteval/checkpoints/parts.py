"""Finding and hashing a model's parts in a folder: config, tokenizer, run arguments and more."""

import json
import os
from typing import Any

from pydantic import Field

from ckpteval.checkpoints import model_files
from ckpteval.checkpoints.listing import list_folder
from ckpteval.checkpoints.model_files import FILES_OF, MODEL_FILES, NAMED_TEMPLATE, TEMPLATES
from ckpteval.checkpoints.other_files import nested_files
from ckpteval.core.cache import Cache
from ckpteval.core.digest import digest, digest_files
from ckpteval.core.files import Stamp, read_whole
from ckpteval.core.limits import LARGEST_CHECKPOINT_JSON
from ckpteval.core.records import Record
from ckpteval.core.s3 import Unreachable
from ckpteval.core.stamp_cache import cached_by_stamp
from ckpteval.formats.arguments import CHECKPOINT_FILES, RUN_FILES, read_run_args
from ckpteval.formats.inert import Damaged
from ckpteval.layouts.weight_sets import ADAPTER_CONFIG

PART_FILES = MODEL_FILES | {*RUN_FILES, *CHECKPOINT_FILES}

_NO_EFFECT = {
    *("transformers_version", "_name_or_path", "name_or_path", "use_cache", "is_local"),
    *("peft_version", "base_model_name_or_path", "inference_mode"),
}

RunArgs = dict[str, Any] | str
"""The trainer's arguments, or why they cannot be read."""


class Parts(Record):
    folder: str
    files: dict[str, Stamp]
    digests: dict[str, str]
    """A digest for each part that is there: the keys of `FILES_OF`, chat_template and run_args."""
    base: str | None = None
    """The model that training started from, where a config names it."""
    end_tokens: str | None = None
    """A digest of the tokens that end a text, where a config names them."""
    private_files: list[str] = Field(default=[])
    run_args: RunArgs = Field(default={}, exclude=True)
    is_one_file: bool = False
    """Whether the config named the file, which then need not have a known name."""

    def at(self, folder: str) -> "Parts":
        return self.model_copy(update={"folder": folder})

    @property
    def path(self) -> str:
        return f"{self.folder}/{min(self.files)}" if self.is_one_file else self.folder

    def stamps(self, names: frozenset[str]) -> dict[str, Stamp]:
        own = {*self.files} if self.is_one_file else names & self.files.keys()
        if names >= TEMPLATES:
            own |= set(filter(NAMED_TEMPLATE.fullmatch, self.files))
        return {f"{self.folder}/{name}": self.files[name] for name in own}


def _is_part(name: str) -> bool:
    return name in PART_FILES or bool(NAMED_TEMPLATE.fullmatch(name))


def named_templates(folder: str) -> dict[str, Stamp]:
    nested = nested_files(folder, [model_files.TEMPLATES_FOLDER])
    return {name: each for name, each in nested.items() if _is_part(name)}


def parts_among(folder: str, files: dict[str, Stamp]) -> Parts:
    relevant = {name: files[name] for name in sorted(filter(_is_part, files))}
    parts = Parts(folder=folder, files=relevant, digests={})
    digests, base = {}, None
    # Decoding ignores the generation config, except for the tokens that end a text.
    ends = named_ends = _settings_in(parts, "generation_config.json").get("eos_token_id")
    if name := next((each for each in ("config.json", "params.json") if each in files), None):
        config = _settings_in(parts, name)
        base = config.get("_name_or_path")
        if "generation_config.json" not in files and ADAPTER_CONFIG not in files:
            named_ends = config.get("eos_token_id")
        digests["config"] = digest([_without(config, _NO_EFFECT), ends])
    if ADAPTER_CONFIG in files:
        config = _settings_in(parts, ADAPTER_CONFIG)
        base, revision = config.get("base_model_name_or_path"), config.get("revision")
        base = f"{base}@{revision}" if base and revision else base
        if isinstance(targets := config.get("target_modules"), list):  # the order is arbitrary
            config["target_modules"] = sorted(targets, key=str)
        digests["adapter"] = digest(_without(config, _NO_EFFECT))
    if not model_files.VOCABULARIES.isdisjoint(files):
        settings = _settings_in(parts, "tokenizer_config.json")
        vocabulary = _digests_of(parts, model_files.TOKENIZER - {"tokenizer_config.json"})
        own = _without(settings, {"chat_template", *_NO_EFFECT})
        digests["tokenizer"] = digest([vocabulary, own])
        template = settings.get("chat_template")
        digests["chat_template"] = digest([_digests_of(parts, TEMPLATES), template])
    if processors := _digests_of(parts, FILES_OF["image_processor"]):
        digests["image_processor"] = digest(processors)
    names = [name for name in (*RUN_FILES, *CHECKPOINT_FILES) if name in files]
    arguments = {name: arguments_of(f"{folder}/{name}") for name in names}
    run_args = arguments[names[0]][0] if names else {}
    private_files = [name for name, (_, has_secrets) in arguments.items() if has_secrets]
    if run_args:
        digests["run_args"] = digest(run_args)
    found = {"digests": digests, "run_args": run_args, "private_files": private_files}
    if named_ends is not None:
        listed = named_ends if isinstance(named_ends, list) else [named_ends]
        found["end_tokens"] = digest(sorted(listed, key=str))
    return parts.model_copy(update=found | {"base": str(base) if base else None})


def parts_in(folder: str) -> Parts | None:
    try:
        return _cached_parts(_part_files(folder), folder)
    except OSError:
        return None


def remote_parts_in(folder: str, known: Cache) -> Parts:
    """Keep the answer on disk, so that a later command needs no request, and no store."""
    files = _part_files(folder)
    if (found := known.get(key := f"parts {digest([folder, files])}")) is None:
        try:
            parts = parts_among(folder, files)
        except FileNotFoundError as error:  # the next listing has the new version
            raise Unreachable(str(error), "try again") from None
        known.put(key, found := parts.model_dump(mode="json") | {"run_args": parts.run_args})
    return Parts.model_validate(found)


def _part_files(folder: str) -> dict[str, Stamp]:
    files = list_folder(folder)[0] | named_templates(folder)
    return {name: files[name] for name in filter(_is_part, files)}


@cached_by_stamp(1024)
def _cached_parts(files: dict[str, Stamp], folder: str) -> Parts:
    return parts_among(folder, files)


def arguments_of(path: str) -> tuple[RunArgs, bool]:
    """Read a file of run arguments, and say whether it may hold secrets."""
    try:
        return read_run_args(path)
    except Damaged as error:
        return f"{path} cannot be read: {error}", True


def _settings_in(parts: Parts, name: str) -> dict[str, Any]:
    if name not in parts.files:
        return {}
    path = os.path.join(parts.folder, name)
    if parts.files[name][0] > LARGEST_CHECKPOINT_JSON:
        return {"unread": digest_files([path])}
    content = read_whole(path)
    try:
        return dict(json.loads(content))
    except (ValueError, TypeError, RecursionError):  # the worker reports it
        return {"unreadable": content.hex()}


def _digests_of(parts: Parts, names: frozenset[str]) -> dict[str, str]:
    return {os.path.relpath(p, parts.folder): digest_files([p]) for p in parts.stamps(names)}


def _without(settings: dict[str, Any], keys: set[str]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key not in keys}
