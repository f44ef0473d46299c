"""Reading a config file, with errors that name the line."""

import re
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, ClassVar

import yaml
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from ckpteval.config.schema import Config
from ckpteval.core.errors import UserError
from ckpteval.core.limits import DEEPEST_NESTING, LARGEST_CONFIG, ModestLoader
from ckpteval.core.text import read_text
from ckpteval.trackers.settings import SECRET_KEYS

DEFAULT_CONFIG = Path("configs/config.yaml")

Place = Sequence[str | int]

_MOST_ERRORS = 50
_SECRET = re.compile(rf"\b({'|'.join([*SECRET_KEYS, 'env'])})\b.*")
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
    """Where a config comes from: files, each merged into those before, then overrides."""

    files: Sequence[Path]
    overrides: Mapping[str, Any] = field(default_factory=dict)

    @property
    def name(self) -> str:
        """The config's name in a command that a message tells the user to type."""
        return str(self.files[-1]) if self.files else "CONFIG"

    def load(self) -> Config:
        data: dict[str, Any] = {}
        for layer in (*map(_read, self.files), self.overrides):
            data = _merged(data, layer)
        try:
            return Config.model_validate(data)
        except ValidationError as error:
            problems = dict(map(self._explain, reversed(error.errors()[:_MOST_ERRORS])))
            lines = [f"{place}: {text}" for place, text in reversed(problems.items())]
            lines += ["and further mistakes"] * (error.error_count() > _MOST_ERRORS)
            raise UserError("\n".join(lines)) from None

    def output(self) -> Path:
        """Read only `output`, so that a watcher can be stopped even if the rest is invalid."""
        named = _read(self.files[-1]).get("output", Config.model_fields["output"].default)
        return Path(str(named)).expanduser()

    def locate(self, place: Place) -> str:
        """Name a setting for an error: "configs/config.yaml, line 7: tasks.arc.prompt"."""
        dotted = "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in place).lstrip(".")
        if not self.files:
            return dotted or "the config"
        try:
            line = _line_of(_composed(read_text(self.files[-1], LARGEST_CONFIG)), place)
        except (UserError, yaml.YAMLError, RecursionError):  # the file was edited meanwhile
            line = None
        where = f"{self.files[-1]}, line {line}" if line else str(self.files[-1])
        return f"{where}: {dotted}" if dotted else where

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


@lru_cache(maxsize=1)
def _composed(text: str) -> yaml.Node | None:
    node: yaml.Node | None = yaml.compose(text, _Loader)
    return node


def _read(path: Path) -> dict[str, Any]:
    text = read_text(path, LARGEST_CONFIG)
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
            "indent with spaces, not tabs" if line.lstrip(" ").startswith("\t") else "",
            'put a template in quotes: "{{ field }}"' if "{{" in line else "",
        ) from None
    if not isinstance(data, dict):
        raise UserError(f"{path} must hold a mapping with the keys `checkpoints` and `tasks`")
    return data


def _merged(base: Mapping[str, Any], update: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in update.items():
        both = isinstance(value, Mapping) and isinstance(base.get(key), Mapping)
        merged[key] = _merged(base[key], value) if both else value
    return merged


def _line_of(node: yaml.Node | None, place: Place) -> int | None:
    line = None
    for part in place:
        if isinstance(node, yaml.MappingNode):
            found = next(((k, v) for k, v in node.value if k.value == str(part)), None)
        elif isinstance(node, yaml.SequenceNode) and isinstance(part, int):
            found = (node.value[part],) * 2 if part < len(node.value) else None
        else:
            found = None
        if found:
            line, node = found[0].start_mark.line + 1, found[1]
        elif not isinstance(part, int):  # a lone item may stand for a list, and has no index
            break
    return line
