"""Walking folders to find candidates: paths that look like checkpoints by their names alone.

A folder that a layout recognises is a checkpoint, unless it has numbered checkpoints inside, which
makes it a run. In any other folder, each weight file is a checkpoint. The step comes from the
checkpoint's own name, or from a step folder above it, as in checkpoint-100/model/.
"""

import fnmatch
import os
import re
from collections.abc import Collection, Hashable, Iterable, Iterator
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from ckpteval import layouts
from ckpteval.checkpoints.listing import list_folder
from ckpteval.checkpoints.other_files import nested_files
from ckpteval.checkpoints.parts import PART_FILES
from ckpteval.config.sources import Source
from ckpteval.core import paths
from ckpteval.core.bounded import step_in
from ckpteval.core.files import Stamp, names_in, retry_stale
from ckpteval.core.names import RESULTS_PREFIX
from ckpteval.layouts import SHARD_FILE, SHARD_FOLDER, layout_of_file, layout_of_folder
from ckpteval.layouts.base import Candidate, is_for_resuming
from ckpteval.layouts.naming import WEIGHT_SUFFIXES, is_step_folder, names_only_a_step
from ckpteval.layouts.steps import last_number, may_have_step, numbers_in
from ckpteval.layouts.weight_sets import PRETRAINED, has_adapter, has_pretrained_files

_MAX_DEPTH = 8
_UNKNOWN = "not a checkpoint of a known layout"
AN_AVERAGE = "an average of several steps; name it in `path` to evaluate it"
_OTHER_FORMATS = (".h5", ".hdf5", ".keras", ".gguf", ".nemo", ".msgpack", ".onnx", ".pdparams")
_ARCHIVES = (".pkl", ".npz", ".zip", ".tar", ".gz", ".zst", ".index")
_MOST_LEVELS = 3  # between a step's folder and its model


def paths_matching(base: Path, pattern: str) -> list[str]:
    if not pattern:
        return [str(base)] if paths.exists(base) else []
    return sorted(paths.matching(base, pattern))


class Search:
    """One walk over a source's folders. It adds the paths that it rejects to `skipped`."""

    def __init__(self, source: Source, skipped: dict[str, str]) -> None:
        self._source = source
        self._skipped = skipped
        self._seen: set[Hashable] = set()
        self._links: list[tuple[str, int]] = []
        self._listing = cache(list_folder)
        self._left_out = 0
        """The number of paths so far that were excluded, seen before, or put off as links."""
        self.missed: dict[str, str] = {}
        """The paths that look like checkpoints but cannot be evaluated, each with the reason."""

    def candidates(self, base: Path, pattern: str) -> list[Candidate]:
        self._note_unreadable(base, pattern)
        found = [self._with_outer_files(each) for each in self._matching(base, pattern)]
        whole = {each.named_by for each in found}
        self.missed = {
            path: reason
            for path, reason in self.missed.items()
            if whole.isdisjoint(map(str, (path, *Path(path).parents)))
        }
        return found

    def _note_unreadable(self, base: Path, pattern: str) -> None:
        """Report the folders that cannot be listed, since `glob` skips them silently."""
        parts = Path(pattern).parts
        above = (paths_matching(base, str(Path(*parts[:n]))) for n in range(1, len(parts)))
        for folder in (str(base), *(path for level in above for path in level)):
            try:
                # The dot also tests the permission to enter the folder.
                retry_stale(partial(os.scandir, f"{folder}/.")).close()
            except (FileNotFoundError, NotADirectoryError):
                continue
            except OSError as error:
                if not is_excluded(self._source, folder):
                    self.missed[folder] = error.strerror or str(error)

    def _with_outer_files(self, candidate: Candidate) -> Candidate:
        """For checkpoint-1/sft/, add the tokenizer and the trainer's files from checkpoint-1/."""
        outer, name = os.path.split(candidate.path)
        layout = layouts.LAYOUTS[candidate.layout]
        is_inner = candidate.path == candidate.folder and candidate.named_by == outer
        if not (is_inner and layout.outer_files):
            return candidate
        try:
            files = self._listing(outer)[0]
        except OSError:
            return candidate
        if files.keys().isdisjoint({*PART_FILES, *layout.outer_files}):
            return candidate
        files = {n: each for n, each in files.items() if not layout.owns(n, files)}
        own, nested = (
            {f"{name}/{n}": each for n, each in inner.items()}
            for inner in (candidate.files, candidate.nested)
        )
        return replace(candidate, folder=outer, files=files | own, nested=nested)

    def _matching(self, base: Path, pattern: str) -> Iterator[Candidate]:
        @cache
        def is_behind_link(folder: str) -> bool:
            direct = os.path.join(base.resolve(), os.path.relpath(folder or ".", base))
            return os.path.realpath(folder) != os.path.normpath(direct)

        # Links come last, so that `last -> checkpoint-300` is known by the real name.
        matches = sorted(
            paths_matching(base, pattern), key=lambda m: is_behind_link(os.path.dirname(m))
        )
        for match in dict.fromkeys(map(self._above_ranks, matches)):
            yield from self._visit(match, 0) if paths.isdir(match) else self._file(match)
        while self._links:
            yield from self._walk(*self._links.pop(0))

    def itself(self, path: str) -> Iterator[Candidate]:
        path = self._above_ranks(path)
        return self._walk(path, _MAX_DEPTH) if paths.isdir(path) else self._file(path)

    def _above_ranks(self, path: str) -> str:
        """A path that names one rank's folder or file means the checkpoint with all the ranks.

        A factory's source keeps the file, as in earlier releases: part of a model cannot fit it.
        """
        for folder in () if self._source.model.factory else (path, os.path.dirname(path)):
            outer, name = os.path.split(folder)
            is_rank = layouts.RANK_FOLDER.fullmatch(name)
            if is_rank and layout_of_folder("", nested_files(outer or ".", [name])):
                return outer or "."
        return path

    def _file(self, path: str) -> Iterator[Candidate]:
        folder, name = os.path.dirname(path) or ".", os.path.basename(path)
        try:
            files, subfolders = self._listing(folder)
        except OSError:
            return
        # A pattern that matches a weight file inside a checkpoint's folder means that folder.
        if layout_of_folder(os.path.basename(folder), [name]) and _has_weights([name]):
            inner = SHARD_FOLDER.fullmatch(os.path.basename(folder)) and SHARD_FILE.match(name)
            outer = os.path.dirname(folder)
            holds_step = inner and is_step_folder(os.path.basename(outer))
            yield from self._visit(outer if holds_step else folder, _MAX_DEPTH)
        elif name in subfolders:  # a link that cannot be followed
            yield from self._visit(path, 0)
        elif name not in files:
            self._skipped[ascii(path).strip("'")] = _UNKNOWN
        else:
            yield from self._loose_files(folder, files, [name], say_why=True)

    def _loose_files(
        self, folder: str, files: dict[str, Stamp], names: Iterable[str], *, say_why: bool
    ) -> Iterator[Candidate]:
        """Yield the files that are checkpoints. One in a step folder gets its other files too."""
        for name in names:
            path = os.path.normpath(os.path.join(folder, name))
            if is_excluded(self._source, path) or layouts.IGNORED_PATH.search(path):
                self._left_out += 1
            elif (layout := layout_of_file(name)) is None or "/" in name:  # or among the shards
                if is_of_another_format(name):
                    self.missed[path] = _UNKNOWN
                elif say_why or name.endswith(WEIGHT_SUFFIXES):
                    self._skipped[path] = _UNKNOWN
            elif os.path.islink(path) and Path(os.path.realpath(path)).name in {*files} - {name}:
                self._skipped[path] = "a link to another checkpoint"
            elif self._has_own_folder(layout, folder, name, files):
                nested = nested_files(folder, self._listing(folder)[1])
                own = _without_weights(files) | {name: files[name]}
                yield Candidate(path, layout, folder, own, folder, _without_weights(nested))
            else:
                yield Candidate(path, layout, folder, {name: files[name]}, path)

    def _has_own_folder(
        self, layout: str, folder: str, file_name: str, beside: Collection[str]
    ) -> bool:
        """Whether a file's folder names the checkpoint, as in it_100/model.pt."""
        name, stated = os.path.basename(folder), self._source.step
        if layouts.LAYOUTS[layout].owns_folder(name, beside):
            return True
        if stated is not None:
            return step_in(stated, file_name) is None and step_in(stated, name) is not None
        # A folder whose name is a bare number may be a run, named after its seed or job id.
        numbered = (n for n in beside if layout_of_file(n) and numbers_in(n) != (None, None))
        is_run = name.isdecimal() and (file_name.endswith(("ckpt.pt", ".ckpt")) or any(numbered))
        return is_step_folder(name) and not is_run and numbers_in(file_name) == (None, None)

    def _visit(self, folder: str, depth: int) -> Iterator[Candidate]:
        """Walk a folder unless it is to be left out. A link waits until all else is walked."""
        is_results = os.path.basename(folder).startswith(RESULTS_PREFIX)
        ignored = is_results or layouts.IGNORED_PATH.search(folder)
        is_wanted = not (ignored or is_excluded(self._source, folder))
        if is_wanted and not os.path.islink(folder):
            yield from self._walk(folder, depth)
            return
        self._left_out += 1
        if is_wanted and not Path(folder).parent.resolve().is_relative_to(os.path.realpath(folder)):
            self._links.append((folder, depth))

    def _walk(self, folder: str, depth: int) -> Iterator[Candidate]:
        """Yield the folder if it is a checkpoint, and otherwise the checkpoints below it."""
        name = os.path.basename(folder)
        try:
            if (identity := retry_stale(lambda: paths.identity(folder))) in self._seen:
                self._left_out += 1
                return
            self._seen.add(identity)
            listing = self._listing(folder)
            # No search goes below a reference, so its shards count whatever its name is.
            is_last = depth == _MAX_DEPTH and layout_of_folder(name, listing[0]) is None
            is_step = is_last or is_step_folder(name)
            files, subfolders = _with_shard_folder(folder, *listing, is_step=is_step)
            folder.encode()
        except FileNotFoundError:  # the trainer has just deleted it
            return
        except (OSError, UnicodeEncodeError) as error:
            printable = folder.encode(errors="backslashreplace").decode()
            self.missed[printable] = getattr(error, "strerror", "the name is not valid UTF-8")
            return
        layout = layout_of_folder(name, files)
        if is_unasked_average(self._source, layout, name):
            self._left_out += 1
            self._skipped[folder] = AN_AVERAGE
            return
        left_out = self._left_out
        inner = subfolders if depth < _MAX_DEPTH else []
        below = [c for sub in inner for c in self._visit(os.path.join(folder, sub), depth + 1)]
        if layout is None or not (is_step_folder(name) or name in layouts.MODEL_FOLDERS):
            parts = {n for n in files if layout and layouts.is_part_of_folder(n, files)}
            below += self._loose_files(folder, files, sorted(files.keys() - parts), say_why=False)
        if _has_model_in_subfolder(folder, files, below):
            yield from (each for each in below if each.named_by == folder)
        elif layout is None or _is_run(name, files, below):
            yield from below
            if below and has_pretrained_files(files):
                self.missed[folder] = "the model in the run's own folder has no step"
            elif not below and names_only_a_step(name) and left_out == self._left_out:
                self.missed[folder] = _UNKNOWN
            elif files and not below and depth == 0 and not subfolders:
                self._skipped[folder] = _UNKNOWN
        elif files or not subfolders:
            nested = {n: s for n, s in nested_files(folder, listing[1]).items() if n not in files}
            yield Candidate(folder, layout, folder, files, _step_folder_of(folder, files), nested)
        else:  # it has a checkpoint's name, but only subfolders
            yield from below


def _step_folder_of(folder: str, files: Collection[str]) -> str:
    """Find the folder whose name has the step, such as step_100 for step_100/actor/model/."""
    parent, name = os.path.split(folder)
    outer = os.path.basename(parent)
    # An adapter's name may have a number, as in checkpoint-100/lora_r16/.
    is_adapter = names_only_a_step(outer) and has_adapter(files) and not is_step_folder(name)
    is_inner = is_step_folder(outer) and not outer.isdecimal() and last_number(name) is None
    if is_inner or is_adapter or name in layouts.MODEL_FOLDERS:
        return parent
    if names_only_a_step(name):  # the usual case, which need not pay for making Paths
        return folder
    above = Path(folder)
    for _ in range(1 + _MOST_LEVELS):
        if names_only_a_step(above.name):
            return str(above)
        if above.name == "checkpoints" or is_step_folder(above.name) or last_number(above.name):
            break
        above = above.parent
    return folder


def _has_model_in_subfolder(folder: str, files: Collection[str], below: list[Candidate]) -> bool:
    """Whether a step's folder has its model only one level down, as PEFT saves a named adapter."""
    inner = [c for c in below if c.named_by == folder and c.path == c.folder != folder]
    # What FSDP and DeepSpeed save beside an adapter is for resuming.
    loadable = [name for name in files if PRETRAINED.fullmatch(name) and "_fsdp" not in name]
    has_shards = any(SHARD_FILE.fullmatch(name) or "_fsdp" in name for name in files)
    usable = [c for c in inner if has_adapter(c.files) or not has_shards]
    is_alone = all(c.named_by == folder and c.folder != folder for c in below)
    return is_alone and not loadable and any(has_pretrained_files(c.files) for c in usable)


def is_unasked_average(source: Source, layout: str | None, name: str) -> bool:
    if layout is None:
        return False
    is_average = layouts.LAYOUTS[layout].is_average
    return is_average(name) and not is_average(source.path.rstrip("/*"))


def is_of_another_format(name: str) -> bool:
    may_be_anything = name.endswith(_ARCHIVES) and re.search("ckpt|checkpoint|model", name)
    return bool(name.endswith(_OTHER_FORMATS) or may_be_anything) and not is_for_resuming(name)


def _is_run(name: str, files: Collection[str], below: list[Candidate]) -> bool:
    """Whether a folder with a model is a run, with that model beside numbered checkpoints."""
    numbered = [c for c in below if c.files and may_have_step(c.named_by)]
    if not (is_step_folder(name) and _has_weights(n for n in files if not is_for_resuming(n))):
        return bool(numbered)
    # It has weights and a step's name. Step folders inside make it a run named after its seed.
    inner = (os.path.basename(c.path) for c in numbered if c.path == c.named_by)
    return any(is_step_folder(each) and not SHARD_FOLDER.fullmatch(each) for each in inner)


def _without_weights(files: dict[str, Stamp]) -> dict[str, Stamp]:
    others = (n for n in files if not (n.endswith(WEIGHT_SUFFIXES) or layout_of_file(n)))
    return {name: files[name] for name in others}


def _has_weights(files: Iterable[str]) -> bool:
    return any(name.endswith(layouts.WEIGHT_FILE_ENDINGS) for name in files)


def _with_shard_folder(
    folder: str, files: dict[str, Stamp], subfolders: list[str], *, is_step: bool
) -> tuple[dict[str, Stamp], list[str]]:
    """Add the files of a step folder's subfolder of shards to its own, as for DeepSpeed."""
    if ranks := list(filter(layouts.RANK_FOLDER.fullmatch, subfolders)):
        joined = files | nested_files(folder, ranks)
        if layout_of_folder("", joined) != layout_of_folder("", files):
            return joined, [each for each in subfolders if each not in ranks]
    if subfolders and is_step:
        inners = list(filter(SHARD_FOLDER.fullmatch, subfolders))
        for inner in inners if len(inners) == 1 else ():  # with several, the folder is a run
            shards = list_folder(f"{folder}/{inner}")[0]
            # A run whose name is a bare number may have just one checkpoint so far.
            is_run = names_only_a_step(inner) and os.path.basename(folder).isdecimal()
            if any(map(SHARD_FILE.fullmatch, shards)) and not is_run:
                files = files | {f"{inner}/{name}": each for name, each in shards.items()}
                subfolders = [s for s in subfolders if has_adapter(names_in(f"{folder}/{s}"))]
    return files, subfolders


def is_excluded(source: Source, path: str) -> bool:
    if not source.exclude:
        return False
    # A pattern may name any consecutive parts of the path: a run, a checkpoint, or all.
    parts = path.replace("://", ":/").split("/")  # as `normpath` leaves the patterns
    ends = range(1, len(parts) + 1)
    spans = ["/".join(parts[start:end]) for end in ends for start in range(end)]
    patterns = (os.path.normpath(os.path.expanduser(pattern)) for pattern in source.exclude)
    return any(fnmatch.filter(spans, pattern) for pattern in patterns)
