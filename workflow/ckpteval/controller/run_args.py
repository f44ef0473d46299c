"""The arguments that a trainer saved, read as plain data and with secrets removed."""

import io
import math
import pickle
import re
import zipfile
from typing import Any

import yaml

RUN_FILES = ("args.yaml", "hparams.yaml")
CHECKPOINT_FILES = ("training_args.bin",)

_SECRET_NAME = re.compile(
    r"(.*[\W_])?((hub|hf|auth|access|api)[\W_]?(token|key)|secret\w*|passw(or)?d|credentials?)"
    r"|token|key|wandb[\W_]key",
    re.IGNORECASE,
)
_URL_PASSWORD = re.compile(r"(?<=://)[^/\s]*@")
_MAX_DEPTH = 12
_MAX_ITEMS = 100_000


def read_run_args(path: str) -> dict[str, Any]:
    """Raises ValueError if the file cannot be read. No code in it runs."""
    try:
        if path.endswith(".yaml"):
            with open(path, "rb") as file:
                loaded = yaml.load(file, _InertLoader)
        else:
            with zipfile.ZipFile(path) as archive:
                name = next(name for name in archive.namelist() if name.endswith("data.pkl"))
                loaded = _InertUnpickler(io.BytesIO(archive.read(name))).load()
        arguments = _Simplifier().plain(loaded, 0)
    except Exception as error:  # a damaged pickle can raise anything
        raise ValueError(f"{path} cannot be read: {error!r:.200}") from None
    return arguments if isinstance(arguments, dict) else {}


class _Inert:
    """Stands in for every class and function that a pickle names, and only keeps their data."""

    arguments: tuple[Any, ...] = ()
    state: Any = None
    items: dict[Any, Any]

    def __new__(cls, *arguments: Any, **_: Any) -> "_Inert":
        self = super().__new__(cls)
        self.arguments, self.items = arguments, {}
        return self

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items[key] = value

    def extend(self, values: list[Any]) -> None:
        self.arguments += tuple(values)

    def data(self) -> Any:
        single = self.arguments[0] if len(self.arguments) == 1 else self.arguments or None
        return self.items or (self.state if isinstance(self.state, dict) else single)


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type[_Inert]:
        return type(name, (_Inert,), {})

    def persistent_load(self, _: Any) -> None:
        return None  # a tensor's storage


class _InertLoader(yaml.SafeLoader):
    def construct_any(self, tag: str, node: yaml.Node) -> Any:
        if isinstance(node, yaml.MappingNode):
            fields = self.construct_mapping(node, deep=True)
            return fields.get("dictitems", fields)
        if isinstance(node, yaml.SequenceNode):
            items = self.construct_sequence(node, deep=True)
            if "pathlib" in tag:
                return "/".join(map(str, items)).replace("//", "/")
            return items[0] if len(items) == 1 and "apply" in tag else items
        return node.value


_InertLoader.add_multi_constructor("", _InertLoader.construct_any)  # type: ignore[no-untyped-call]
_InertLoader.add_implicit_resolver(  # type: ignore[no-untyped-call]
    "tag:yaml.org,2002:float", re.compile(r"[-+]?[0-9.]+[eE][-+]?[0-9]+$"), list("-+0123456789")
)


class _Simplifier:
    """Makes JSON data. Aliases can make a small file expand without end, so items are counted."""

    def __init__(self) -> None:
        self._items = 0

    def plain(self, value: Any, depth: int) -> Any:
        self._items += 1
        if self._items > _MAX_ITEMS:
            raise ValueError(f"it has more than {_MAX_ITEMS:,} values")
        if depth > _MAX_DEPTH or isinstance(value, type):
            return None
        if isinstance(value, _Inert):
            return self.plain(value.data(), depth + 1)
        if isinstance(value, dict):
            kept = (key for key in value if not _SECRET_NAME.fullmatch(str(key)))
            return {str(key): self.plain(value[key], depth + 1) for key in kept}
        if isinstance(value, list | tuple | set):
            items = sorted(value, key=str) if isinstance(value, set) else value
            return [self.plain(item, depth + 1) for item in items]
        if value is None or isinstance(value, int):
            return value
        if isinstance(value, float) and math.isfinite(value):
            return value
        return _URL_PASSWORD.sub("", str(value))
