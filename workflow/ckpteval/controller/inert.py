"""Reading pickles and tagged YAML as plain data. Nothing that they name is imported or run."""

import io
import pickle
import re
import zipfile
from typing import Any

import yaml


class Inert:
    """Stands in for every class and function that a pickle names, and only keeps their data."""

    arguments: tuple[Any, ...] = ()
    state: Any = None
    items: dict[Any, Any]

    def __new__(cls, *arguments: Any, **_: Any) -> "Inert":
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


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type[Inert]:
        return type(name, (Inert,), {})

    def persistent_load(self, _: Any) -> None:
        return None  # a tensor's storage


def read_torch_file(path: str) -> Any:
    """What `torch.save` wrote, without the tensors' values."""
    with zipfile.ZipFile(path) as archive:
        name = next((name for name in archive.namelist() if name.endswith("data.pkl")), "data.pkl")
        return _Unpickler(io.BytesIO(archive.read(name))).load()


class _Loader(yaml.SafeLoader):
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


_Loader.add_multi_constructor("", _Loader.construct_any)
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), list("-+0123456789")
)


def read_yaml(path: str) -> Any:
    with open(path, "rb") as file:
        return yaml.load(file, _Loader)
