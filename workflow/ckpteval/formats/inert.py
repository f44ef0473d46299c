"""Reading pickles and tagged YAML as plain data. Nothing that they name is imported or run."""

import pickle
import re
import struct
from collections.abc import Iterable
from typing import IO, Any, ClassVar

import yaml

from ckpteval.core.limits import LARGEST_SETTINGS, ModestLoader, YamlPastLimit, mebibytes
from ckpteval.core.s3 import Unreachable
from ckpteval.formats.opening import read_range

_NUMPY_SCALARS = {"f8": "d", "f4": "f", "f2": "e", "i8": "q", "i4": "i", "u1": "B", "b1": "?"}
_MAX_WRAPPERS = 16


class Damaged(Exception):
    """The file is not what its format says. The message says how."""


class Inert:
    """A stand-in for any class or function that a pickle names. It only keeps their data."""

    name: ClassVar[str] = ""
    arguments: tuple[Any, ...]
    state: Any
    items: dict[Any, Any]
    elements: list[Any]

    def __new__(cls, *arguments: Any, **_: Any) -> "Inert":
        self = super().__new__(cls)
        self.arguments, self.state, self.items, self.elements = arguments, None, {}, []
        return self

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items[key] = value

    def append(self, value: Any) -> None:
        self.elements.append(value)

    def data(self) -> Any:
        """Return the object's data, as far as that can be told without its class."""
        if self.items or self.elements:
            return self.items or self.elements
        if isinstance(self.state, dict):
            # OmegaConf's containers and values.
            own = self.state.keys() & {"_content", "_val"} if "_parent" in self.state else ()
            return self.state[min(own)] if own else self.state
        if self.name.startswith("pathlib."):
            return _joined(self.arguments)
        is_numpy = self.name.startswith("numpy.")
        if is_numpy and self.name.endswith(".scalar"):
            return next(iter(_numpy_values(*self.arguments[:2])), None)
        if is_numpy and isinstance(self.state, tuple) and len(self.state) == 5:
            return _numpy_values(self.state[2], self.state[4])  # an array, flattened
        if self.name == "_codecs.encode":  # how old protocols write bytes
            return str(self.arguments[0]).encode("latin-1")
        if self.name.endswith(("Dict", "dict")) and not self.arguments:
            return {}
        return self.arguments[0] if len(self.arguments) == 1 else self.arguments or None


def opened(value: Any) -> Any:
    """Return the data of a stand-in, and any other value as it is."""
    for _ in range(_MAX_WRAPPERS):
        if not isinstance(value, Inert):
            return value
        value = value.data()
    return None


def mapping(value: Any) -> dict[Any, Any]:
    """Return a value's items or attributes, or an empty dict if it has neither."""
    value = opened(value)
    return value if isinstance(value, dict) else {}


class Unpickler(pickle._Unpickler):
    """This extends the pure-Python unpickler, as the C one allocates any length that it reads."""

    dispatch = {  # noqa: RUF012
        code: load
        for code, load in pickle._Unpickler.dispatch.items()
        if bytes([code]) != pickle.BYTEARRAY8
    }

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, encoding="latin-1")

    def find_class(self, module: str, name: str) -> Any:
        return type("StandIn", (Inert,), {"name": f"{module}.{name}"})

    def read_all(self) -> Any:
        try:
            return self.load()
        except Unreachable:
            raise
        except Exception as error:  # a damaged pickle can raise anything
            raise Damaged(f"its pickle cannot be read ({type(error).__name__})") from None


class _Loader(ModestLoader):
    def construct_any(self, tag: str, node: yaml.Node) -> Any:
        if isinstance(node, yaml.MappingNode):
            fields = self.construct_mapping(node, deep=True)
            return fields.get("dictitems", fields)
        if isinstance(node, yaml.SequenceNode):
            items = self.construct_sequence(node, deep=True)
            if "pathlib" in tag:
                return _joined(items)
            return items[0] if len(items) == 1 and "apply" in tag else items
        return node.value


_Loader.add_multi_constructor("", _Loader.construct_any)
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), list("-+0123456789")
)


def read_yaml(path: str) -> Any:
    return parse_yaml(read_range(path, 0, LARGEST_SETTINGS + 1))


def parse_yaml(content: bytes) -> Any:
    if len(content) > LARGEST_SETTINGS:
        raise Damaged(f"it holds more than the limit of {mebibytes(LARGEST_SETTINGS)}")
    try:
        return yaml.load(content, _Loader)
    except YamlPastLimit as error:
        raise Damaged(error.problem) from None
    except Exception as error:  # constructors raise more than YAMLError
        # Not the error's own text, which may quote a line that holds a secret.
        mark = getattr(error, "problem_mark", None)
        raise Damaged(f"it is not YAML{f' at line {mark.line + 1}' if mark else ''}") from None


def _joined(parts: Iterable[object]) -> str:
    return "/".join(part for part in parts if isinstance(part, str)).replace("//", "/")


def _numpy_values(dtype: Any = None, content: Any = None) -> list[Any]:
    """Decode a NumPy scalar or small array. A large array is no setting, and gives nothing."""
    try:
        code, content = _NUMPY_SCALARS[dtype.arguments[0]], opened(content)
        values = struct.iter_unpack(f"<{code}", content) if len(content) < 4096 else ()
        return [value for (value,) in values]
    except (AttributeError, LookupError, TypeError, struct.error):
        return []
