"""Finding checkpoints for `model.convert`. They may be of any format, so only names can tell."""

import contextlib
import glob
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from ckpteval.checkpoints.search import Search, is_excluded, is_of_another_format
from ckpteval.config.sources import Source
from ckpteval.core import paths
from ckpteval.core.bounded import step_in
from ckpteval.core.files import Stamp, stamp
from ckpteval.core.names import RESULTS_PREFIX
from ckpteval.formats import safetensors_file
from ckpteval.layouts import layout_of_file
from ckpteval.layouts.base import Candidate, is_for_resuming
from ckpteval.layouts.naming import is_step_folder
from ckpteval.layouts.steps import may_have_step
from ckpteval.layouts.unknown import UNKNOWN
from ckpteval.layouts.weight_sets import has_pretrained_files

_NOT_THE_TRAINERS = (".nfs", ".DS_Store", ".held.json", "__pycache__", RESULTS_PREFIX)
_NO_WEIGHTS = re.compile(r".*\.(jsonl?|ya?ml|txt|log|out|err|csv|png|jpg|tmp|part(ial)?|lock)")


def search_for(source: Source, skipped: dict[str, str]) -> Search:
    return (_AnyFormat if source.model.convert else Search)(source, skipped)


class _AnyFormat(Search):
    """A known layout still proves its checkpoints whole. Any other one has to settle."""

    def candidates(self, base: Path, pattern: str) -> list[Candidate]:
        return list(map(_with_every_file, super().candidates(base, pattern)))

    def itself(self, path: str) -> Iterator[Candidate]:
        if paths.isdir(path):
            yield _with_every_file(self._folder(path))
        elif _is_of_a_known_format(path):
            yield from super().itself(path)
        elif found := stamp(path):
            folder, name = os.path.split(path)
            yield Candidate(path, UNKNOWN, folder or ".", {name: found}, path)

    def _walk(self, folder: str, depth: int) -> Iterator[Candidate]:
        try:
            identity = paths.identity(folder) if self._is_one_checkpoint(folder, depth) else None
        except OSError:  # the usual walk says why
            identity = None
        if identity is None:
            yield from super()._walk(folder, depth)
        elif identity not in self._seen:
            self._seen.add(identity)
            yield self._folder(folder, depth)

    def _is_one_checkpoint(self, folder: str, depth: int) -> bool:
        name, stated = os.path.basename(folder), self._source.step
        if is_step_folder(name) and not name.isdecimal():
            return True
        # A run's name may have a number too, such as its seed.
        files, subfolders = self._listing(folder)
        has_steps = any(is_step_folder(each) or each == "checkpoints" for each in subfolders)
        if has_steps or any(map(_names_a_checkpoint, files)):
            return False
        if name.isdecimal() or (stated is not None and step_in(stated, name) is not None):
            return True
        if depth == 0 and not may_have_step(name):  # such as step_100/params, if `path` names it
            return is_step_folder(os.path.basename(os.path.dirname(folder)))
        is_asked_for = depth == 0 and self._pattern_names_them
        return may_have_step(name) and (is_asked_for or any(map(is_of_another_format, files)))

    @property
    def _pattern_names_them(self) -> bool:
        """Whether `path` ends in a pattern such as snapshot-* or *.flax, and not in a bare star."""
        last = Path(self._source.path).name
        return glob.has_magic(last) and bool(last.strip("*"))

    def _folder(self, folder: str, depth: int = 0) -> Candidate:
        model = self._source.model.model_copy(update={"convert": None})
        usual = Search(self._source.model_copy(update={"model": model}), {})
        known = list(usual._walk(folder, depth))
        if len(known) == 1 and _is_a_trainers_folder(known[0]):
            return known[0]
        parent, name = os.path.split(folder)
        is_inner = is_step_folder(os.path.basename(parent)) and not may_have_step(name)
        return Candidate(
            folder, UNKNOWN, folder, _every_file(folder), parent if is_inner else folder
        )

    def _loose_files(
        self, folder: str, files: dict[str, Stamp], names: Iterable[str], *, say_why: bool
    ) -> Iterator[Candidate]:
        """`say_why` is set for a file that the pattern itself has matched."""
        in_step_folder = is_step_folder(os.path.basename(folder))
        for name in names:
            path = os.path.normpath(os.path.join(folder, name))
            is_asked_for = say_why and (in_step_folder or self._pattern_names_them)
            is_wanted = (is_asked_for or _names_a_checkpoint(name)) and not is_for_resuming(name)
            if not is_wanted or is_excluded(self._source, path) or _is_of_a_known_format(path):
                yield from super()._loose_files(folder, files, [name], say_why=say_why)
            else:
                named_by = folder if in_step_folder and not may_have_step(name) else path
                yield Candidate(path, UNKNOWN, folder, {name: files[name]}, named_by)


def _names_a_checkpoint(name: str) -> bool:
    """Whether a file's name is like step_100.flax or model_100.gguf."""
    is_likely = is_step_folder(name) or is_of_another_format(name) or layout_of_file(name)
    return bool(is_likely and may_have_step(Path(name).stem) and not _NO_WEIGHTS.fullmatch(name))


def _is_of_a_known_format(path: str) -> bool:
    """Other programs write .bin and .ckpt files too. torch's are zip files."""
    if layout_of_file(os.path.basename(path)) is None:
        return False
    with contextlib.suppress(OSError), paths.open_file(path) as file:
        return path.endswith(safetensors_file.SUFFIXES) or b"PK".startswith(file.read(2))
    return True


def _is_a_trainers_folder(candidate: Candidate) -> bool:
    """A step's name alone passes for a transformers checkpoint whose save has just begun."""
    if candidate.layout == "huggingface":
        return has_pretrained_files(candidate.files) or any("/" in n for n in candidate.files)
    return candidate.layout != "single_file"


def _with_every_file(candidate: Candidate) -> Candidate:
    if candidate.path == candidate.named_by != candidate.folder:  # a file among a run's others
        return candidate
    if candidate.layout == UNKNOWN and candidate.path == candidate.folder:
        return candidate
    others = {
        n: each for n, each in _every_file(candidate.folder).items() if n not in candidate.files
    }
    return replace(candidate, nested=others)


def _every_file(folder: str) -> dict[str, Stamp]:
    """Hidden files too, since formats such as Zarr keep their metadata in those."""
    found = {}
    for parent, subfolders, names in paths.walk(folder):
        subfolders[:] = filter(_is_the_trainers, subfolders)
        for path in (os.path.join(parent, name) for name in filter(_is_the_trainers, names)):
            if paths.isfile(path) and (each := stamp(path)):
                found[os.path.relpath(path, folder)] = each
    return found


def _is_the_trainers(name: str) -> bool:
    return name.isprintable() and not name.startswith(_NOT_THE_TRAINERS)
