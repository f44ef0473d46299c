"""Walking folders for what looks like a checkpoint: the rules that tell one from a run."""

import fnmatch
import glob
import os
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from ckpteval.checkpoints.listing import list_folder
from ckpteval.checkpoints.other_files import nested_files
from ckpteval.checkpoints.parts import PART_FILES
from ckpteval.config.sources import Source
from ckpteval.core.bounded import step_in
from ckpteval.core.files import Stamp, names_in, retry_stale
from ckpteval.core.names import RESULTS_PREFIX
from ckpteval.layouts import (
    LAYOUTS,
    MODEL_FOLDERS,
    SHARD_FILE,
    SHARD_FOLDER,
    STAGING_PREFIXES,
    WEIGHT_FILE_ENDINGS,
    is_part_of_folder,
    layout_of_file,
    layout_of_folder,
)
from ckpteval.layouts.base import Candidate, is_for_resuming
from ckpteval.layouts.naming import WEIGHT_SUFFIXES, is_step_folder, names_only_a_step
from ckpteval.layouts.steps import last_number, numbers_in, parse_name
from ckpteval.layouts.weight_sets import ADAPTER_FILES, PRETRAINED, has_pretrained_files

_MAX_DEPTH = 8
_UNKNOWN = "not a checkpoint of a known layout"
_OTHER_FORMATS = (".h5", ".hdf5", ".keras", ".gguf", ".nemo", ".msgpack", ".onnx", ".pdparams")
_OF_ANY_KIND = (".pkl", ".npz", ".zip", ".tar", ".gz", ".zst", ".index")
_MOST_LEVELS = 3  # between a step's folder and its model


def paths_matching(base: Path, pattern: str) -> list[str]:
    if not pattern:
        return [str(base)] if os.path.exists(base) else []
    found = glob.glob(pattern, root_dir=base, recursive=True)
    return sorted(os.path.normpath(os.path.join(base, match)) for match in found)


def _open_folder(folder: str) -> None:
    """The dot makes it need the permission to enter the folder, besides that to list it."""
    os.scandir(f"{folder}/.").close()


class Search:
    def __init__(self, source: Source, skipped: dict[str, str]) -> None:
        self._source = source
        self._skipped = skipped
        self._seen: set[tuple[int, int]] = set()
        self._links: list[tuple[str, int]] = []
        self._listing = cache(list_folder)
        self._passed = 0
        """How many paths were left out on purpose, or for later."""
        self.missed: dict[str, str] = {}
        """What looks like a checkpoint and cannot be evaluated, each with the reason."""

    def candidates(self, base: Path, pattern: str) -> list[Candidate]:
        self._name_unreadable(base, pattern)
        found = [self._with_outer_files(each) for each in self._matching(base, pattern)]
        whole = {each.named_by for each in found}
        self.missed = {
            path: reason
            for path, reason in self.missed.items()
            if whole.isdisjoint(map(str, (path, *Path(path).parents)))
        }
        return found

    def _name_unreadable(self, base: Path, pattern: str) -> None:
        """Globbing passes over the folders that it cannot list, without a word."""
        parts = Path(pattern).parts
        above = (paths_matching(base, str(Path(*parts[:n]))) for n in range(1, len(parts)))
        for folder in (str(base), *(path for level in above for path in level)):
            try:
                retry_stale(partial(_open_folder, folder))
            except (FileNotFoundError, NotADirectoryError):
                continue
            except OSError as error:
                if not is_excluded(self._source, folder):
                    self.missed[folder] = error.strerror or str(error)

    def _with_outer_files(self, candidate: Candidate) -> Candidate:
        """In checkpoint-1/sft/, the tokenizer and the Trainer's own files lie one level up."""
        outer, name = os.path.split(candidate.path)
        layout = LAYOUTS[candidate.layout]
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
        for match in matches:
            if os.path.isdir(match):
                yield from self._visit(match, 0)
            else:
                yield from self._file(match)
        while self._links:
            yield from self._walk(*self._links.pop(0))

    def itself(self, path: str) -> Iterator[Candidate]:
        return self._walk(path, _MAX_DEPTH) if os.path.isdir(path) else self._file(path)

    def _file(self, path: str) -> Iterator[Candidate]:
        folder, name = os.path.dirname(path) or ".", os.path.basename(path)
        try:
            files, subfolders = self._listing(folder)
        except OSError:
            return
        # The weights inside a checkpoint's folder stand for the folder.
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
        """Those that are each a checkpoint. In a step's folder, its small files are theirs."""
        for name in names:
            path = os.path.normpath(os.path.join(folder, name))
            if is_excluded(self._source, path):
                self._passed += 1
            elif (layout := layout_of_file(name)) is None:
                if _is_of_another_format(name):
                    self.missed[path] = _UNKNOWN
                elif say_why or name.endswith(WEIGHT_SUFFIXES):
                    self._skipped[path] = _UNKNOWN
            elif os.path.islink(path) and os.path.basename(os.path.realpath(path)) in (
                files.keys() - {name}
            ):
                self._skipped[path] = "a link to another checkpoint"
            elif self._names_step(folder, name, files):
                nested = nested_files(folder, self._listing(folder)[1])
                own = _without_weights(files) | {name: files[name]}
                yield Candidate(path, layout, folder, own, folder, _without_weights(nested))
            else:
                yield Candidate(path, layout, folder, {name: files[name]}, path)

    def _names_step(self, folder: str, file_name: str, beside: Iterable[str]) -> bool:
        """Whether a file's step is in its folder's name, as in it_100/model.pt."""
        name, stated = os.path.basename(folder), self._source.step
        if stated is not None:
            return step_in(stated, file_name) is None and step_in(stated, name) is not None
        # A folder whose name is a bare number may be a run, called after its seed or its job.
        numbered = (n for n in beside if layout_of_file(n) and numbers_in(n) != (None, None))
        is_run = name.isdecimal() and (file_name.endswith(("ckpt.pt", ".ckpt")) or any(numbered))
        return is_step_folder(name) and not is_run and numbers_in(file_name) == (None, None)

    def _visit(self, folder: str, depth: int) -> Iterator[Candidate]:
        is_ours = os.path.basename(folder).startswith((RESULTS_PREFIX, *STAGING_PREFIXES))
        is_wanted = not (is_ours or is_excluded(self._source, folder))
        if is_wanted and not os.path.islink(folder):
            yield from self._walk(folder, depth)
            return
        self._passed += 1
        if is_wanted and not Path(folder).parent.resolve().is_relative_to(os.path.realpath(folder)):
            self._links.append((folder, depth))

    def _walk(self, folder: str, depth: int) -> Iterator[Candidate]:
        name = os.path.basename(folder)
        try:
            status = retry_stale(lambda: os.stat(folder))
            if (status.st_dev, status.st_ino) in self._seen:
                self._passed += 1
                return
            self._seen.add((status.st_dev, status.st_ino))
            listing = self._listing(folder)
            files, subfolders = _with_shards(folder, *listing)
            folder.encode()
        except FileNotFoundError:  # rotated away just now
            return
        except (OSError, UnicodeEncodeError) as error:
            printable = folder.encode(errors="backslashreplace").decode()
            self.missed[printable] = getattr(error, "strerror", "the name is not valid UTF-8")
            return
        layout = layout_of_folder(name, files)
        passed = self._passed
        inner = subfolders if depth < _MAX_DEPTH else []
        below = [c for sub in inner for c in self._visit(os.path.join(folder, sub), depth + 1)]
        if layout is None or not (is_step_folder(name) or name in MODEL_FOLDERS):
            loose = (n for n in sorted(files) if not (layout and is_part_of_folder(n, files)))
            below += self._loose_files(folder, files, loose, say_why=False)
        if _lies_in_a_subfolder(folder, files, below):
            yield from (each for each in below if each.named_by == folder)
        elif layout is None or _is_run(name, files, below):
            yield from below
            if below and has_pretrained_files(files):
                self.missed[folder] = "the model in the run's own folder has no step"
            elif not below and names_only_a_step(name) and passed == self._passed:
                self.missed[folder] = _UNKNOWN
            elif files and not below and depth == 0 and not subfolders:
                self._skipped[folder] = _UNKNOWN
        elif files or not subfolders:
            nested = {n: s for n, s in nested_files(folder, listing[1]).items() if n not in files}
            yield Candidate(folder, layout, folder, files, _named_by(folder, files), nested)
        else:
            yield from below


def _named_by(folder: str, files: Collection[str]) -> str:
    """In step_100/model/ and in global_step_100/actor/huggingface/, the step's folder."""
    parent, name = os.path.split(folder)
    outer = os.path.basename(parent)
    # An adapter's name may have a number, as in checkpoint-100/lora_r16/.
    is_adapter = names_only_a_step(outer) and _has_adapter(files) and not is_step_folder(name)
    is_inner = is_step_folder(outer) and not outer.isdecimal() and last_number(name) is None
    if is_inner or is_adapter or name in MODEL_FOLDERS:
        return parent
    if names_only_a_step(name):  # most are, and making Paths is slow
        return folder
    above = Path(folder)
    for _ in range(1 + _MOST_LEVELS):
        if names_only_a_step(above.name):
            return str(above)
        if above.name == "checkpoints" or is_step_folder(above.name) or last_number(above.name):
            break
        above = above.parent
    return folder


def _lies_in_a_subfolder(folder: str, files: Collection[str], below: list[Candidate]) -> bool:
    """Whether a step's folder has its model only one level down, as PEFT saves a named adapter."""
    inner = [c for c in below if c.named_by == folder and c.path == c.folder != folder]
    # What FSDP and DeepSpeed save beside an adapter is for resuming.
    loadable = [name for name in files if PRETRAINED.fullmatch(name) and "_fsdp" not in name]
    has_shards = any(SHARD_FILE.fullmatch(name) or "_fsdp" in name for name in files)
    usable = [c for c in inner if _has_adapter(c.files) or not has_shards]
    is_alone = all(c.named_by == folder and c.folder != folder for c in below)
    return is_alone and not loadable and any(has_pretrained_files(c.files) for c in usable)


def _has_adapter(files: Collection[str]) -> bool:
    return any(name in files for name in ADAPTER_FILES)


def _is_of_another_format(name: str) -> bool:
    may_be_anything = name.endswith(_OF_ANY_KIND) and re.search("ckpt|checkpoint|model", name)
    return bool(name.endswith(_OTHER_FORMATS) or may_be_anything) and not is_for_resuming(name)


def _is_run(name: str, files: Collection[str], below: list[Candidate]) -> bool:
    """A run's folder often holds the final model too, beside its numbered checkpoints."""
    numbered = [c for c in below if c.files and _is_numbered(c.named_by)]
    if not (is_step_folder(name) and _has_weights(n for n in files if not is_for_resuming(n))):
        return bool(numbered)
    # Unless it is a checkpoint with more inside, it is a run that is named after its seed.
    inner = (os.path.basename(c.path) for c in numbered if c.path == c.named_by)
    return any(is_step_folder(each) and not SHARD_FOLDER.fullmatch(each) for each in inner)


def _is_numbered(path: str) -> bool:
    return last_number(path) is not None or parse_name(path).guess is not None


def _without_weights(files: dict[str, Stamp]) -> dict[str, Stamp]:
    others = (n for n in files if not (n.endswith(WEIGHT_SUFFIXES) or layout_of_file(n)))
    return {name: files[name] for name in others}


def _has_weights(files: Iterable[str]) -> bool:
    return any(name.endswith(WEIGHT_FILE_ENDINGS) for name in files)


def _with_shards(
    folder: str, files: dict[str, Stamp], subfolders: list[str]
) -> tuple[dict[str, Stamp], list[str]]:
    """In a step's folder, a subfolder of shards counts among the files."""
    if subfolders and is_step_folder(os.path.basename(folder)):
        inners = list(filter(SHARD_FOLDER.fullmatch, subfolders))
        for inner in inners if len(inners) == 1 else ():  # with several, the folder is a run
            shards = list_folder(f"{folder}/{inner}")[0]
            # A run whose name is a bare number may have just one checkpoint so far.
            is_run = names_only_a_step(inner) and os.path.basename(folder).isdecimal()
            if any(map(SHARD_FILE.fullmatch, shards)) and not is_run:
                files = files | {f"{inner}/{name}": each for name, each in shards.items()}
                subfolders = [s for s in subfolders if _has_adapter(names_in(f"{folder}/{s}"))]
    return files, subfolders


def is_excluded(source: Source, path: str) -> bool:
    if not source.exclude:
        return False
    # A pattern may name any stretch of the path: a run, a checkpoint, or the whole of it.
    parts = path.split("/")
    ends = range(1, len(parts) + 1)
    stretches = ["/".join(parts[start:end]) for end in ends for start in range(end)]
    patterns = (os.path.normpath(os.path.expanduser(pattern)) for pattern in source.exclude)
    return any(fnmatch.filter(stretches, pattern) for pattern in patterns)
