"""The model that `start` puts at a run's step 0. It is scanned as a reference is."""

import os
from collections.abc import Callable
from dataclasses import replace

from ckpteval.checkpoints.catalog import Checkpoint, Run
from ckpteval.checkpoints.discovery import Found, find_reference
from ckpteval.checkpoints.history import History
from ckpteval.checkpoints.inspection import Inspection
from ckpteval.checkpoints.run_scan import RunScan
from ckpteval.config.sources import Reference, Source
from ckpteval.core.errors import UserError, some_of
from ckpteval.core.settings import ModelSettings
from ckpteval.layouts.weight_sets import ADAPTER_CONFIG, has_pretrained_files

BASE = "base"

_OF_THE_TRAINERS_FILES = {"type", "factory", "convert", "weights_key", "rename"}
_OF_A_TOKENIZER = ("tokenizer", "chat_template")

Scan = Callable[[History, tuple[Source, ...]], RunScan]


def with_start(run: Run, history: History, scan: Scan) -> Run:
    """Add step 0, unless the trainer has saved one. It waits for the run's first checkpoint."""
    stated = sorted({source.start for source in run.sources if source.start})
    if len(stated) > 1:
        raise UserError(f"the sources of {run.name} name several: {some_of(stated)}")
    own = [c for c in run.checkpoints.values() if c.record.versions and not c.superseded]
    if history.start and run.sources and not stated:
        history.start.sources = []
    is_wanted = stated or (history.start and history.start.sources)
    if not (is_wanted and own) or (0 in run.checkpoints and not _is_from_results(own[0])):
        return run
    if own[0].step == 0:  # the history was lost, and the start's results were taken for a save's
        del history.steps[0], own[0]
    start, found = history.start or History(run=run.name, is_reference=True), list[Found]()
    try:
        found = [_find(name, run, own[0]) for name in stated if own]
    except UserError:
        if not (start.steps and start.sources == stated):
            raise  # otherwise it has been deleted since, and its results stay
    history.start, start.sources = start, stated or start.sources
    start.run_dir = own[0].run_dir if own else start.run_dir
    on_disk = Inspection(start, found, {}, is_rescan=False)
    scanned = scan(start, found[0].sources if found else ()).run(on_disk, run.dtype)
    if 0 not in scanned.checkpoints:
        raise UserError(f"{some_of(stated)} is {some_of(on_disk.skipped.values())}")
    checkpoint = _as_step_zero(scanned.checkpoints[0], run, own, is_base=start.sources == [BASE])
    if start.steps:
        start.steps[0] = checkpoint.record
    return replace(
        run,
        checkpoints={0: checkpoint} | {s: each for s, each in run.checkpoints.items() if s != 0},
        arguments_by_digest={**scanned.arguments_by_digest, **run.arguments_by_digest},
    )


def _is_from_results(checkpoint: Checkpoint) -> bool:
    return checkpoint.step == 0 and not checkpoint.record.layout


def _find(name: str, run: Run, first: Checkpoint) -> Found:
    """A transformers folder is loaded as it is, and any other as the run's checkpoints are."""
    path, settings = _base_of(first) if name == BASE else name, run.model
    settle = run.sources[0].settle
    found = find_reference(Reference(path=path, name=run.name, model=settings, settle=settle))
    files, layout = found.candidate.files, found.candidate.layout
    is_pretrained = has_pretrained_files(files) and files.keys() & {"config.json", ADAPTER_CONFIG}
    needs_own_code = (settings.factory or settings.convert) and layout == first.record.layout
    if is_pretrained and not needs_own_code:
        defaults = ModelSettings().model_dump(include=_OF_THE_TRAINERS_FILES)
        settings = settings.model_copy(update=defaults)
    if name == BASE and is_pretrained:  # without any adapter that lies beside it
        settings = settings.model_copy(update={"type": "hf"})
    return replace(found, sources=(found.sources[0].model_copy(update={"model": settings}),))


def _base_of(adapter: Checkpoint) -> str:
    if adapter.base:
        return os.path.dirname(min(adapter.base.weights))
    if adapter.model and isinstance(adapter.model.base, str):
        raise UserError(adapter.model.base)
    raise UserError(
        f"`{BASE}` means an adapter's base model, and {adapter.record.path} has no separate one",
        f"name the model that training started from; for a folder of that name, write ./{BASE}",
    )


def _as_step_zero(
    start: Checkpoint, run: Run, own: list[Checkpoint], *, is_base: bool
) -> Checkpoint:
    """Whatever training made these weights, this run has not begun."""
    inputs = {name: each for name, each in start.record.inputs.items() if name != "logged"}
    lender, is_readable = None, start.is_present
    if own and start.model:
        first = own[0]
        if "run_args" in first.inputs and not start.record.embedded_args:
            inputs["run_args"] = first.inputs["run_args"]
        if _takes_the_runs_tokenizer(start, first, is_base=is_base):
            inputs |= {name: first.inputs[name] for name in _OF_A_TOKENIZER if name in first.inputs}
            lender = _with_same_tokenizer(own)
            is_readable = is_readable and lender is not None
    record = start.record.updated(
        inputs=inputs,
        epoch=0.0 if any(each.record.epoch is not None for each in own) else None,
        contents=start.record.contents.model_copy(update={"logged": {}}),
    )
    return replace(
        start,
        record=record,
        sources=tuple(source for source in run.sources if source.start and is_readable),
        is_gone=not (is_readable or start.incomplete),
        asks_for_evaluation=True,
        inputs=record.current_inputs(run.dtype, is_readable=is_readable),
        tokens=0,
        is_start=True,
        tokenizer_from=lender,
    )


def _takes_the_runs_tokenizer(start: Checkpoint, first: Checkpoint, *, is_base: bool) -> bool:
    """An adapter is often trained with a chat template that its base lacks."""
    if not (start.model and first.model and "tokenizer" in first.model.parts):
        return False
    if all(start.inputs.get(name) == first.inputs.get(name) for name in _OF_A_TOKENIZER):
        return False
    can_load_it = first.model.type != "mistral" or start.model.type == "mistral"
    return can_load_it and (is_base or "tokenizer" not in start.inputs)


def _with_same_tokenizer(own: list[Checkpoint]) -> Checkpoint | None:
    """The oldest that can supply the first one's. The choice thus lasts while that is held."""
    for each in own:
        supplier = each.model.parts.get("tokenizer") if each.model else None
        is_elsewhere = supplier not in (None, each.record.own, each.record.inner)
        is_same = all(each.inputs.get(n) == own[0].inputs.get(n) for n in _OF_A_TOKENIZER)
        if is_same and (each.is_readable or is_elsewhere):
            return each
    return None
