"""Finding all that makes a checkpoint's model besides its weights: config, tokenizer and base."""

import os
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

from ckpteval.checkpoints.hub import local_folder
from ckpteval.checkpoints.listing import list_folder
from ckpteval.checkpoints.model_files import FILES_OF
from ckpteval.checkpoints.parts import Parts, RunArgs, arguments_of, parts_in, remote_parts_in
from ckpteval.checkpoints.record import CheckpointRecord
from ckpteval.checkpoints.servers import server_digest
from ckpteval.checkpoints.torchtitan_rotary import llama_config, renames_queries
from ckpteval.core.cache import Cache
from ckpteval.core.digest import digest, digest_files
from ckpteval.core.errors import UserError
from ckpteval.core.files import Stamp, stamp
from ckpteval.core.paths import isfile
from ckpteval.core.records import ABSENT, Base
from ckpteval.core.s3 import is_remote
from ckpteval.core.settings import ModelSettings
from ckpteval.core.stamp_cache import cached_by_stamp
from ckpteval.formats.arguments import RUN_FILES
from ckpteval.layouts import layout_of_folder, mistral
from ckpteval.layouts.base import Candidate, Incomplete
from ckpteval.layouts.weight_sets import weights_of
from ckpteval.tasks.converter import FIELDS, converter
from ckpteval.tasks.user_code import UserFunction

_BY_ARGUMENT = {"math_operator": "grok", "vision_patch_size": "graphcore_clip"}


@dataclass(frozen=True, slots=True)
class ModelSpec:
    type: str
    parts: dict[str, Parts]
    """The folder that supplies each of config, adapter, tokenizer and image_processor."""
    base: Base | str | None
    """For an adapter: its base, or why that cannot be had."""
    code: dict[str, Stamp]
    inputs: dict[str, str]
    """A digest of each of these things that there is, but for the base's weights."""
    settings: ModelSettings

    @property
    def base_weights(self) -> Base | None:
        return self.base if isinstance(self.base, Base) else None


class ModelFinder:
    """Finds the models of one run's checkpoints, and reads what they share only once."""

    def __init__(
        self, settings: ModelSettings, run_dir: str, arguments: dict[str, RunArgs], known: Cache
    ) -> None:
        """`arguments` are those that have been seen in the run's checkpoints, by their digests."""
        self._settings, self._run_dir, self._arguments = settings, run_dir, arguments
        self._run = remote_parts_in(run_dir, known) if is_remote(run_dir) else parts_in(run_dir)
        self._tokenizer = _stated_tokenizer(settings.tokenizer)
        self._base = _named(settings.base, "model.base", needs="config")
        self._code, self._inputs = _stated_inputs(settings)
        self._detected = cache(self._detect)
        self._base_weights = cache(self._find_weights)

    @cached_property
    def parts_of_run(self) -> list[str]:
        offered = set(self._run.digests if self._run else ()) - {"run_args"}
        return sorted(offered | ({"run_args"} if self._run_args else set()))

    def find(self, record: CheckpointRecord) -> ModelSpec:
        """The run's folder supplies only what it offered while the checkpoint could be read."""
        own, settings, contents = record.own, self._settings, record.contents
        saved_type = "hf" if settings.convert else contents.model_type
        model_type = settings.type or ("python" if settings.factory else saved_type)
        run_args = self._merged_arguments(record)
        inner = record.inner
        has_config = any(each and "config" in each.digests for each in (inner, own))
        if model_type == "hf" and not (
            settings.type or settings.convert or self._base or has_config
        ):
            names = run_args if isinstance(run_args, dict) else {}
            model_type = next((kind for key, kind in _BY_ARGUMENT.items() if key in names), "hf")
        run = self._run if self._run and record.run_offered else None

        def first(name: str, *order: Parts | None) -> dict[str, Parts]:
            able = (p for p in order if p and name in p.digests)
            allowed = (p for p in able if p is not run or name in record.run_offered)
            return {name: found} if (found := next(allowed, None)) else {}

        parts = first("adapter", inner, own, run) if model_type == "peft" else {}
        reference = parts.get("adapter", inner or own).base
        if model_type == "mistral" and isinstance(run_args, dict):
            reference = str(run_args.get("model_id_or_path") or "") or None
        base: Base | str | None = None
        stated = self._base
        has_own_base = bool(contents.full_weights) and len(contents.weights) > 1
        needs_base = model_type == "peft" and not has_own_base
        if needs_base or (model_type == "mistral" and mistral.ADAPTER in contents.weights):
            base, stated = self._base_weights(settings.base or reference, model_type)
        parts |= first(
            "config",
            *(
                [stated]
                if needs_base or (settings.convert and stated)
                else [inner, own, stated, run]
            ),
        )
        parts |= first("tokenizer", self._tokenizer, inner, own, run, stated)
        parts |= first("image_processor", inner, own, run, stated, self._tokenizer)
        if "tokenizer" not in parts and not stated and reference:
            for name in {"tokenizer", "image_processor"} - parts.keys():
                parts |= first(name, self._detected(reference))
        if "tokenizer" not in parts and contents.tokenizer:
            parts |= first("tokenizer", self._detected(contents.tokenizer, "tokenizer"))
        inputs = {name: supplier.digests[name] for name, supplier in parts.items()}
        if "tokenizer" in parts:
            inputs["chat_template"] = parts["tokenizer"].digests.get("chat_template", ABSENT)
        ends = parts["adapter"].end_tokens if "adapter" in parts else None
        if ends and "config" in parts and ends != parts["config"].end_tokens:
            inputs["end_tokens"] = ends
        if model_type == "hf" and contents.weights == [mistral.ADAPTER] and not settings.convert:
            # As an adapter without a base, it fails only the tasks that need the model.
            remedy = "restore those files; a PEFT adapter must be called adapter_model.safetensors"
            model_type, base = "peft", str(UserError(mistral.LONE_ADAPTER, remedy))
        if run_args:
            inputs["run_args"] = self._digest_of(run_args)
        if contents.logged:
            inputs["logged"] = digest(contents.logged)
        inputs |= self._inputs
        if settings.convert:  # it may read any of the checkpoint's files
            read = [own.digests, inner and inner.digests, record.other_files]
            inputs["model_code"] = digest([inputs["model_code"], read])
        elif self._is_renamed_torchtitan(record) and llama_config(parts.get("config")):
            # Earlier releases left Q and K paired. The digest outdates the results of that model.
            model_type, inputs["model_code"] = "torchtitan", digest("rotary halves")
        return ModelSpec(model_type, parts, base, self._code, inputs, settings)

    def _is_renamed_torchtitan(self, record: CheckpointRecord) -> bool:
        """It goes by the files' names, as a history may be from before torchtitan had a layout."""
        settings = self._settings
        if not settings.rename or settings.factory or settings.type not in (None, "torchtitan"):
            return False
        layout = layout_of_folder(os.path.basename(record.path), record.files)
        is_torchtitans = layout == "torchtitan" and not record.contents.generic_layout
        return is_torchtitans and renames_queries(settings.rename)

    @cached_property
    def _run_args(self) -> RunArgs:
        """A training_args.bin in the run's folder appears only at the end, so it is not used."""
        if self._run and not self._run.files.keys().isdisjoint(RUN_FILES):
            return self._run.run_args
        above = Path(self._run_dir).absolute().parent
        of_valle = above.with_name("config.yaml") if above.name == "ckpt" else None
        return arguments_of(str(of_valle))[0] if of_valle and isfile(of_valle) else {}

    def _merged_arguments(self, record: CheckpointRecord) -> RunArgs:
        of_run = self._run_args if "run_args" in record.run_offered else {}
        beside = of_run or self._arguments.get(record.own.digests.get("run_args", ""), {})
        within = self._arguments.get(record.embedded_args or "", {})
        if isinstance(beside, dict) and isinstance(within, dict) and beside and within:
            return beside | within
        return within or beside

    def _digest_of(self, run_args: RunArgs) -> str:
        """Thousands of checkpoints may share one set of arguments."""
        same = (key for key, each in reversed(self._arguments.items()) if each == run_args)
        key = next(same, None) or digest(run_args)
        self._arguments[key] = run_args
        return key

    def _detect(self, reference: str, needs: str = "config") -> Parts | None:
        try:
            return _named(self._as_trained(reference, needs), "base model", needs)
        except UserError:  # only a guess; the result then fails for want of a tokenizer
            return None

    def _as_trained(self, reference: str, part: str = "config") -> str:
        """A relative path starts where the trainer was started: most likely, above its run."""
        run = Path(self._run_dir).absolute()
        places = (folder / reference for folder in (run, *run.parents))
        models = (p for p in places if any((p / name).is_file() for name in FILES_OF[part]))
        return str(next(models, reference))

    def _find_weights(
        self, reference: str | None, model_type: str
    ) -> tuple[Base | str, Parts | None]:
        remedy = "set model.base to the folder or Hub id of the model that it was trained on"
        if reference is None:
            return str(UserError("the adapter does not name its base model", remedy)), None
        stated = self._settings.base is not None
        try:
            named = reference if stated else self._as_trained(reference)
            folder = os.path.abspath(local_folder(named, "the base", weights=True))
            files = list_folder(folder)[0]
            if model_type != "mistral":
                names = weights_of(Candidate(folder, "", folder, files, folder)).weights
            elif not (names := [name for name in mistral.MERGED if name in files][:1]):
                raise Incomplete(f"it has no {mistral.MERGED[0]}")
        except UserError as error:
            return f"{error}\n  {remedy}", None
        except (Incomplete, OSError) as error:
            return str(UserError(f"the base model {reference} is unusable: {error}", remedy)), None
        weights = {f"{folder}/{name}": files[name] for name in names}
        return Base(weights=weights, stamp=digest(weights)), parts_in(folder)


def _stated_inputs(settings: ModelSettings) -> tuple[dict[str, Stamp], dict[str, str]]:
    code, inputs = {}, {}
    if settings.weights_key or settings.rename:
        inputs["weight_names"] = digest([settings.weights_key, list(settings.rename.items())])
    if settings.server is not None:
        inputs["server"] = server_digest(settings.server)
    if settings.factory is not None:
        try:
            function = UserFunction.find(settings.factory)
            function.check()
            stamps = ((os.path.abspath(file), stamp(file)) for file in function.sources())
            code = {path: each for path, each in stamps if each}
            inputs["model_code"] = digest([function.name, function.digest()])
        except UserError as error:
            raise UserError(f"model.factory: {error}") from None
    if settings.convert is not None:
        program = converter(settings.convert)
        program.check(FIELDS)
        scripts = program.sources()
        code |= {os.path.abspath(file): each for file in scripts if (each := stamp(file))}
        own = [program.without_scripts(), sorted(digest_files([file]) for file in scripts)]
        inputs["model_code"] = digest([inputs.get("model_code"), own])
        inputs["weight_names"] = digest([inputs.get("weight_names"), "converted"])
    return code, inputs


def _stated_tokenizer(reference: str | None) -> Parts | None:
    path = Path(reference or "").expanduser()
    if path.is_file() and path.name not in FILES_OF["tokenizer"] and (found := stamp(path)):
        return _one_file({str(path): found})
    return _named(reference, "model.tokenizer", needs="tokenizer")


@cached_by_stamp(16)
def _one_file(files: dict[str, Stamp]) -> Parts:
    ((path, found),) = files.items()
    folder, name = os.path.split(os.path.abspath(path))
    digests = {"tokenizer": digest_files([path])}
    return Parts(folder=folder, files={name: found}, digests=digests, is_one_file=True)


def _named(reference: str | None, setting: str, needs: str) -> Parts | None:
    if reference is None:
        return None
    parts = parts_in(local_folder(reference, setting))
    if parts is None or needs not in parts.digests:
        wanted = "config.json" if needs == "config" else "tokenizer files, such as tokenizer.json"
        raise UserError(f"{setting}: {reference} has no {wanted}")
    return parts
