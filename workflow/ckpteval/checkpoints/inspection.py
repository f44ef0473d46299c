"""Opening what was found in one run: each is whole, incomplete, a duplicate or no checkpoint."""

import os
import time
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ckpteval.checkpoints.discovery import Found
from ckpteval.checkpoints.history import History
from ckpteval.checkpoints.model_files import MODEL_FILES
from ckpteval.checkpoints.renumbering import Misread, epoch_of, step_of
from ckpteval.checkpoints.resumes import Overlaps, note_saves
from ckpteval.checkpoints.same_step import outranked, precedence, series_of
from ckpteval.config.sources import Source
from ckpteval.core.errors import some_of
from ckpteval.core.files import stamp
from ckpteval.core.s3 import Unreachable, is_remote
from ckpteval.layouts import LAYOUTS
from ckpteval.layouts.base import Candidate, Contents, Incomplete, NotACheckpoint
from ckpteval.layouts.mistral import ADAPTER, LONE_ADAPTER
from ckpteval.layouts.naming import is_alias, is_averaged
from ckpteval.layouts.weight_sets import with_adapter

# LLaVA and LongLoRA keep here what they train besides the adapter.
_BESIDE_AN_ADAPTER = ("non_lora_trainables.bin", "trainable_params.bin")


class IncompleteSave(NamedTuple):
    path: str
    epoch: float | None
    reason: str


class _Whole(NamedTuple):
    item: Found
    contents: Contents
    known_as: int | None
    """The step under which these very files were proved whole before."""

    @property
    def step(self) -> int | None:
        return step_of(self.item.reading, self.contents)

    @property
    def epoch(self) -> float | None:
        return epoch_of(self.item.reading, self.contents)


class Inspection:
    """Adds the whole checkpoints to the history. `is_rescan`: this command has scanned before."""

    def __init__(
        self, history: History, found: list[Found], misread: dict[int, Misread], *, is_rescan: bool
    ) -> None:
        self.whole: dict[int, tuple[Source, ...]] = {}
        self.incomplete: dict[int, IncompleteSave] = {}
        self.duplicates: dict[int, list[str]] = {}
        """For a step that several checkpoints have, the paths of those that are not used."""
        self.skipped: dict[str, str] = {}
        self.missed: dict[str, str] = {}
        """The paths that look like checkpoints and get no row, each with the reason."""
        self.warnings: list[str] = []
        self.misread, self.paths = dict(misread), {item.candidate.path for item in found}
        scan = history.scans + 1
        found = sorted(_without_needless_guesses(found), key=precedence)
        self._pass_over(history, found)
        wholes, others = self._open_all(history, found, is_rescan=is_rescan)
        if history.counts is None and (placed := [w for w in wholes if _is_placed(w)]):
            history.counts = "step" if any(w.step is not None for w in placed) else "epoch"
        if history.folders is not None:
            wholes, others = self._without_replaced(history, found, wholes, others)
        for whole in wholes:
            try:
                self._place(history, whole, scan)
            except OSError as error:
                others.append((whole.item, f"cannot be read: {error}"))
            except Unreachable as error:
                others.append((whole.item, error.problem))
        for item, reason in others:
            self._note_incomplete(history, item, reason)
        self._warn_of_unclear_steps(history, wholes)
        self._warn_of_unclear_adapters(history)
        self.has_new_weights = is_rescan and history.scans == scan

    def _open_all(
        self, history: History, found: list[Found], *, is_rescan: bool
    ) -> tuple[list[_Whole], list[tuple[Found, str]]]:
        """The whole checkpoints, and the others with the reasons. Known files are not opened."""
        known = {each.path: s for s, each in history.steps.items() if s not in self.misread}
        wholes, others, earlier = [], [], None
        for item in found:
            candidate, source, step = (
                item.candidate,
                item.sources[0],
                known.get(item.candidate.path),
            )
            before = None if step is None else history.steps[step]
            if (
                before
                and before.is_of(candidate)
                and (before.layout == candidate.layout or _is_read_by_hand(source))
                and as_configured(before.contents, before.files, source) == before.contents
            ):
                wholes.append(_Whole(item, before.contents, step))
            else:
                try:
                    _refuse_if_being_deleted(history, item, source, is_rescan=is_rescan)
                    quiet = history.unchanged_for(candidate, is_rescan=is_rescan)
                    wholes.append(_Whole(item, _inspect(candidate, earlier, source, quiet), None))
                except NotACheckpoint as error:
                    self.skipped[candidate.path] = f"not a checkpoint: {error}"
                except Incomplete as error:
                    others.append((item, str(error)))
                except OSError as error:
                    others.append((item, f"cannot be read: {error}"))
                except Unreachable as error:
                    others.append((item, error.problem))
            earlier = candidate
        return wholes, others

    def _without_replaced(
        self,
        history: History,
        found: list[Found],
        wholes: list[_Whole],
        others: list[tuple[Found, str]],
    ) -> tuple[list[_Whole], list[tuple[Found, str]]]:
        """Of several folders that have had one step, only the latest supplies it."""
        steps = [step_of(each.item.reading, each.contents, history.counts) for each in wholes]
        saves = (
            (step, item, contents)
            for step, (item, contents, _) in zip(steps, wholes, strict=True)
            if step is not None and series_of(item.candidate) not in history.passed_over
        )
        note_saves(history, saves, found, self.misread)
        overlaps = Overlaps(history)
        self.warnings += overlaps.warnings()
        for step, (item, _, _) in zip(steps, wholes, strict=True):
            if step is not None and (owner := overlaps.owners.get(step)) not in (
                None,
                item.run_dir,
            ):
                self.skipped[item.candidate.path] = f"{owner} was saved later, with the same step"
        for item, _ in others:
            step = item.reading.step
            if step is not None and (why := overlaps.why_superseded(item.run_dir, step)):
                self.skipped[item.candidate.path] = why
        return (
            [each for each in wholes if each.item.candidate.path not in self.skipped],
            [each for each in others if each[0].candidate.path not in self.skipped],
        )

    def _pass_over(self, history: History, ordered: list[Found]) -> None:
        """Note the series of files that are not to be used, such as moving averages."""
        averaged = {
            step
            for step, each in history.steps.items()
            if is_averaged(each.path)
            and is_averaged(os.path.relpath(each.path, history.folder_of(each)))
        }
        if self.misread or averaged:  # a series may have lost to one that should not have won
            history.passed_over = list(filter(is_averaged, history.passed_over))
        history.passed_over = sorted({*history.passed_over, *outranked(ordered)})
        if any(map(is_averaged, history.passed_over)):
            reason = "the checkpoint has averaged weights, and the run uses the raw ones"
            self.misread |= dict.fromkeys(averaged, Misread(reason))

    def _place(self, history: History, whole: _Whole, scan: int) -> None:
        candidate = whole.item.candidate
        path, step = candidate.path, step_of(whole.item.reading, whole.contents, history.counts)
        is_passed_over = whole.known_as is None and series_of(candidate) in history.passed_over
        if step is None and _is_placed(whole):
            self.missed[path] = f"it has no {history.counts}, unlike the run's other checkpoints"
        elif step is None:
            self.missed[path] = "no step in its name or its files; see the `step` key"
            if os.path.basename(path) == ADAPTER:
                self.missed[path] += f". Also, {LONE_ADAPTER}"
        elif step in self.whole:
            self.duplicates.setdefault(step, []).append(path)
            if not (is_alias(path) or is_alias(candidate.named_by)):
                self.missed[path] = "another checkpoint has its step; see `path` and the `step` key"
        elif is_passed_over:
            self.missed[path] = "the run uses files of another name; name these in `path`"
        else:
            if whole.known_as != step:
                history.observe(step, whole.epoch, whole.item, whole.contents, scan)
            self.whole[step] = whole.item.sources
            self.misread.pop(step, None)

    def _warn_of_unclear_steps(self, history: History, wholes: list[_Whole]) -> None:
        used = {history.steps[step].path: step for step in self.whole}
        doubts: dict[str, list[str]] = {}
        for whole in wholes:
            reading, step = whole.item.reading, used.get(whole.item.candidate.path)
            is_by_name = step in (reading.step, reading.guess) and step != whole.contents.step
            if reading.doubt and step is not None and is_by_name:
                name = os.path.basename(whole.item.candidate.named_by)
                doubts.setdefault(reading.doubt, []).append(f"{name} as step {step}")
        for doubt, taken in doubts.items():
            self.warnings.append(
                f"{history.run}: took {some_of(taken, 3)}, but is not sure, because {doubt}; "
                "set `step` to say which number is the step"
            )

    def _warn_of_unclear_adapters(self, history: History) -> None:
        """Both cases are scored as PEFT would, which may not be the model that was trained."""
        with_model, with_extras = list[str](), list[str]()
        for step, sources in self.whole.items():
            record = history.steps[step]
            if record.contents.model_type != "peft":
                continue
            if len(record.contents.weights) > 1 and sources[0].model.type is None:
                with_model.append(record.path)
            extras = (n for n in record.files if os.path.basename(n) in _BESIDE_AN_ADAPTER)
            with_extras += (f"{record.folder}/{name}" for name in extras)
        if with_model:
            self.warnings.append(
                f"{some_of(with_model, 3)}: the adapter is applied to the model beside it; set "
                "model.type to hf if that model is already merged, or to peft if it is the base"
            )
        if with_extras:
            self.warnings.append(
                f"{some_of(with_extras, 3)}: the weights in this file are not applied, since PEFT "
                "does not read it; if they were trained, merge the model with the trainer's script"
            )

    def _note_incomplete(self, history: History, item: Found, reason: str) -> None:
        reading, path = item.reading, item.candidate.path
        step = reading.guess if reading.step is None else reading.step
        epoch = reading.epoch
        if step not in history.steps and any(s.path == path for s in history.steps.values()):
            step = None  # it is being rewritten, and its name's number is not its step
        if history.counts != "step" and epoch is not None and (history.counts or step is None):
            step = round(epoch)
        if step is None:
            self.skipped[path] = reason
            self.warnings.append(f"{path} is incomplete, and its step is not known: {reason}")
        elif step not in self.whole:
            later = (s for s in history.steps if s > step and s not in self.misread)
            written = item.candidate.last_change
            if passed := [s for s in later if history.steps[s].version.saved_at >= written]:
                reason = f"abandoned, since step {min(passed)} was saved after it: {reason}"
            self.incomplete[step] = IncompleteSave(path, epoch, reason)


def as_configured(contents: Contents, file_names: Collection[str], source: Source) -> Contents:
    """An adapter beside a full model is applied, unless the config names another type of model."""
    detected = "hf" if contents.is_merged else "peft"
    stated = source.model.type or ("python" if source.model.factory else detected)
    if contents.is_converted != bool(source.model.convert):
        contents = contents.model_copy(update={"is_converted": not contents.is_converted})
    return with_adapter(contents, file_names, applied=stated == "peft")


def _is_read_by_hand(source: Source) -> bool:
    """Such a config worked before its trainer had a layout, and its results must stay current."""
    return bool(source.model.factory or source.model.rename)


def _without_needless_guesses(found: list[Found]) -> list[Found]:
    """A guessed step counts only in a run whose names give nothing better."""
    if all(i.reading.step is None and i.reading.epoch is None for i in found):
        return found
    return [
        i if i.reading.guess is None else replace(i, reading=replace(i.reading, guess=None))
        for i in found
    ]


def _is_placed(whole: _Whole) -> bool:
    return whole.step is not None or whole.epoch is not None


def _inspect(
    candidate: Candidate, earlier: Candidate | None, source: Source, quiet: float
) -> Contents:
    """`quiet`: the seconds for which it has been seen unchanged."""
    contents = LAYOUTS[candidate.layout].inspect(candidate, earlier)
    is_proved = contents.proved and not _may_be_uploading(candidate, earlier)
    if not is_proved and (quiet < source.settle or _is_recent(candidate.last_change, source)):
        raise Incomplete(f"the trainer may still be writing it; waiting {source.settle:g} s")
    return as_configured(contents, candidate.files, source)


def _may_be_uploading(candidate: Candidate, earlier: Candidate | None) -> bool:
    """An uploader need not keep the trainer's order. The previous checkpoint shows what is due."""
    if earlier is None or not is_remote(candidate.folder):
        return False
    lacking = earlier.files.keys() - candidate.files.keys()
    return not MODEL_FILES.isdisjoint(map(os.path.basename, lacking))


def _refuse_if_being_deleted(
    history: History, item: Found, source: Source, *, is_rescan: bool
) -> None:
    """Rotation removes one file at a time, and what is left can pass for another model."""
    known, candidate = history.steps, item.candidate
    step = item.reading.step
    before = known.get(step) if step is not None else None
    if before is None or not (is_rescan or step != max(known)):
        return
    files = candidate.files | candidate.nested
    if before.path == candidate.path and files.items() < (before.files | before.nested).items():
        lost = {*before.needed_files, *before.own.private_files} - files.keys()
        folders = {Path(candidate.folder, each) for name in lost for each in Path(name).parents}
        if any(_is_recent(found[1], source) for found in map(stamp, folders) if found):
            raise Incomplete("its files are being deleted")


def _is_recent(nanoseconds: int, source: Source) -> bool:
    return abs(time.time() - nanoseconds / 1e9) < source.settle
