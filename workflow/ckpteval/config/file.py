"""Reading a config file, with errors that name the line."""

import contextlib
import os
import re
import shlex
import unicodedata
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, ClassVar

import yaml
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from ckpteval.config.overrides import split_override, with_value
from ckpteval.config.schema import Config
from ckpteval.core.errors import UserError
from ckpteval.core.limits import DEEPEST_NESTING, LARGEST_CONFIG, ModestLoader
from ckpteval.core.names import DEFAULT_CONFIG
from ckpteval.core.text import read_text, what_is_near
from ckpteval.trackers.settings import SECRET_KEYS

Place = Sequence[str | int]

_MOST_ERRORS = 50
_MOST_FILES = 100
_SECRET = re.compile(rf"\b({'|'.join([*SECRET_KEYS, 'env'])})\b.*")
# Web pages and word processors leave these in text that is copied from them.
_ODD_SPACE = re.compile(r"(?m)^[ -]*(?:[\w.-]+:? *)?([\xa0\u2000-\u200b\u202f\u3000])")
_SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9_]*)",
    "float": r"[-+]?(([0-9][0-9_]*\.[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+)",
    "merge": r"<<",
}


class _Loader(ModestLoader):
    """YAML as people mean it: `no` and `007` are text, `1e-4` is a number, keys are unique."""

    yaml_implicit_resolvers: ClassVar = {  # type: ignore[misc]
        None: [(f"tag:yaml.org,2002:{tag}", re.compile(f"({p})$")) for tag, p in _SCALARS.items()]
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise yaml.MarkedYAMLError(None, None, "this is not a plain value", key.start_mark)
            if key.value in seen:
                problem = f'the key "{key.value}" appears twice'
                raise yaml.MarkedYAMLError(None, None, problem, key.start_mark)
            seen.add(key.value)
        return super().construct_mapping(node, deep)


@dataclass(frozen=True)
class ConfigSource:
    """Where a config comes from: files, each merged into those before, then the overrides."""

    files: Sequence[Path]
    overrides: Mapping[str, Any] = field(default_factory=dict)
    """From Snakemake's --config, or from a workflow that uses this one as a module."""
    assignments: Sequence[str] = ()
    """From --set, such as "tasks.arc.limit=4"."""

    def command(self, verb: str, *words: str) -> str:
        """A command for the user to type, which reads this same config. It shows no secrets."""
        name = str(self.files[-1]) if self.files else "CONFIG"
        shown = (text for text in self.assignments if not _SECRET.search(text))
        changes = (word for text in shown for word in ("--set", text))
        return shlex.join(["ckpteval", verb, name, *words, *changes])

    def load(self) -> Config:
        data = self._data()
        try:
            return Config.model_validate(data)
        except ValidationError as error:
            problems = dict(map(self._explain, reversed(error.errors()[:_MOST_ERRORS])))
            lines = [f"{place}: {text}" for place, text in reversed(problems.items())]
            lines += ["and further mistakes"] * (error.error_count() > _MOST_ERRORS)
            hints = {file: _odd_space_in(read_text(file)) for file in self.all_files()}
            lines += (f"{file}: {hint}" for file, hint in hints.items() if hint)
            raise UserError("\n".join(lines)) from None

    def output(self) -> Path:
        """Read only `output`, so that a watcher can be stopped even if the rest is invalid."""
        named = self._data().get("output", Config.model_fields["output"].default)
        return Path(str(named)).expanduser()

    def all_files(self) -> list[Path]:
        """The files with those that they include, in the order in which they are merged."""
        return [file for file, _ in self._layers() if file]

    def locate(self, place: Place) -> str:
        """Name a setting for an error: "configs/config.yaml, line 7: tasks.arc.prompt"."""
        dotted = "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in place).lstrip(".")
        depth, line, file = 0, 0, self.files[-1] if self.files else None
        with contextlib.suppress(UserError, yaml.YAMLError, RecursionError):  # edited meanwhile
            for each in reversed(self.all_files() if place else []):
                found = _line_of(_composed(read_text(each, LARGEST_CONFIG)), place)
                depth, line, file = (*found, each) if found[0] > depth else (depth, line, file)
        path = ".".join(map(str, place)).split(".")
        for key in (split_override(text)[0].split(".") for text in self.assignments):
            shared = len(os.path.commonprefix([key, path]))  # noqa: RUF071 (these are lists)
            if shared == len(key) or shared > depth:
                return f"--set {dotted}"
        if file is None:
            return dotted or "the config"
        where = f"{file}, line {line}" if line else str(file)
        return f"{where}: {dotted}" if dotted else where

    def _layers(self) -> Iterator[tuple[Path | None, Mapping[str, Any]]]:
        seen: set[str] = set()
        for file in self.files:
            yield from _with_includes(file, _read(file), (), seen)
        yield from _with_includes(None, self.overrides, (), seen)

    def _data(self) -> dict[str, Any]:
        data: dict[str, Any] = {}
        for _, layer in self._layers():
            data = _merged(data, layer)
        for key, text in map(split_override, self.assignments):
            if key.partition(".")[0] == "include":
                raise UserError("--set include: only a config file can include another")
            try:
                data = with_value(data, key, _value_of(text))
            except UserError as error:
                raise UserError(f"--set {key}: {error}") from None
        return data

    def _explain(self, error: ErrorDetails) -> tuple[str, str]:
        context = error.get("ctx", {})
        steps = (*error["loc"], *context.get("place", ()))
        # Pydantic adds the branch of a union that it tried, which the user never wrote.
        branch = re.compile(r"<.*>|.*\[.*\]|str|bool|int|constrained-\w+")
        place = [p for p in steps if isinstance(p, int) or not branch.fullmatch(p)]
        if "key" in context:
            place.append(str(context["key"]))
        text = error["msg"].removeprefix("Value error, ").replace("Input should", "it should")
        text = re.sub(r"a valid dictionary( or instance of \w+)?", "a mapping of keys", text)
        if error["type"] == "missing":
            text = "this key is required"
        elif text.startswith("it should"):
            text += f", not {error['input']!r:.60}"
        return self.locate(place), text


@lru_cache(maxsize=_MOST_FILES)
def _composed(text: str) -> yaml.Node | None:
    node: yaml.Node | None = yaml.compose(text, _Loader)
    return node


def _with_includes(
    file: Path | None, data: Mapping[str, Any], above: tuple[str, ...], seen: set[str]
) -> Iterator[tuple[Path | None, Mapping[str, Any]]]:
    """Yield what a file includes, and then the file. One that is included twice counts once."""
    named, where = data.get("include") or [], f"{file or 'the config'}: include"
    names = [named] if isinstance(named, str) else named
    if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
        raise UserError(f"{where}: it must be a file's name, or a list of them")
    above += (os.path.realpath(file),) if file else ()
    for name in names:
        other = (file.parent if file else Path()) / Path(name).expanduser()
        real = os.path.realpath(other)
        if real in above:
            raise UserError(f"{where}: {other} would include itself", "remove one of the includes")
        if not os.path.isfile(other):
            remedy = "the path starts at the folder of the file that includes it"
            raise UserError(f"{where}: {other} is not a file", remedy, what_is_near(other))
        if len(seen) >= _MOST_FILES:
            raise UserError(f"{where}: a config may include at most {_MOST_FILES} files")
        if real not in seen:
            seen.add(real)
            yield from _with_includes(other, _read(other), above, seen)
    yield file, data


def _value_of(text: str) -> Any:
    """Read a number, a word such as `true`, or what is in brackets or quotes, as YAML.

    All else is text as it was typed, where YAML would find a comment in `#### (.*)`.
    """
    if not (re.match(r"""\s*["'[{]""", text) or re.fullmatch("|".join(_SCALARS.values()), text)):
        return text
    try:
        return yaml.load(text, _Loader)
    except (yaml.YAMLError, ValueError, RecursionError):
        return text


def _read(path: Path) -> dict[str, Any]:
    if path == DEFAULT_CONFIG and not path.exists():
        remedy = "name your config file, or write this one with `ckpteval init`"
        raise UserError(f"{path} does not exist", what_is_near(path), remedy)
    return _parsed(read_text(path, LARGEST_CONFIG), path)


@lru_cache(maxsize=_MOST_FILES)
def _parsed(text: str, path: Path) -> dict[str, Any]:
    """The result is shared, so callers must not change it."""
    try:
        data = yaml.load(text, _Loader)
    except RecursionError:
        raise UserError(f"{path}: it is nested more than {DEEPEST_NESTING} deep") from None
    except (yaml.YAMLError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        line = text.split("\n")[mark.line] if mark else ""
        raise UserError(
            f"{path}{f', line {mark.line + 1}' if mark else ''}: "
            f"{getattr(error, 'problem', None) or error}",
            _SECRET.sub(r"\1: ...", line.strip())[:200],
            _odd_space_in(text),
            "indent with spaces, not tabs" if line.lstrip(" ").startswith("\t") else "",
            'put a template in quotes: "{{ field }}"' if "{{" in line else "",
        ) from None
    if not isinstance(data, dict):
        problem = f"{path} must hold a mapping with the keys `checkpoints` and `tasks`"
        raise UserError(problem, _odd_space_in(text))
    return data


def _odd_space_in(text: str) -> str:
    """A hint for a config that has failed, if it has such a space before or after a key."""
    if not (found := _ODD_SPACE.search(text)):
        return ""
    line, name = text.count("\n", 0, found.start()) + 1, unicodedata.name(found[1]).lower()
    return (
        f"line {line} has a {name} (U+{ord(found[1]):04X}), which YAML does not take for a space; "
        "replace it with a plain one"
    )


def _merged(base: Mapping[str, Any], update: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in update.items():
        both = isinstance(value, Mapping) and isinstance(base.get(key), Mapping)
        merged[key] = _merged(base[key], value) if both else value
    return merged


def _line_of(node: yaml.Node | None, place: Place) -> tuple[int, int]:
    """Return how many of the place's parts the file has, and the line of the last, or 0."""
    depth = line = 0
    for part in place:
        if isinstance(node, yaml.MappingNode):
            found = next(((k, v) for k, v in node.value if k.value == str(part)), None)
        elif isinstance(node, yaml.SequenceNode) and isinstance(part, int):
            found = (node.value[part],) * 2 if part < len(node.value) else None
        else:
            found = None
        if found:
            depth, line, node = depth + 1, found[0].start_mark.line + 1, found[1]
        elif not isinstance(part, int):  # a lone item may stand for a list, and has no index
            break
    return depth, line
