"""Reading the `.metadata` of torch.distributed.checkpoint, which locates each value's pieces."""

import io
import os
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from ckpteval.core.paths import open_file
from ckpteval.formats.inert import Damaged, Unpickler, mapping
from ckpteval.formats.torch_file import Extent, TorchFile, sizes_in

METADATA = ".metadata"

# Megatron records no nesting, so only the start of a name marks the optimizer's tensors.
_OF_OPTIMIZER = re.compile(r"(chained_\d+\.)?optimizer\.")


class Piece(NamedTuple):
    corner: tuple[int, ...]
    """The index in the whole tensor at which the piece starts."""
    extent: Extent

    def content(self) -> Any:
        """Unpickle the piece, which is stored as a whole `torch.save` file."""
        return TorchFile(self.extent.path, self.extent).content


@dataclass(frozen=True, slots=True, eq=False)
class Sharded:
    shape: tuple[int, ...] | None
    """The whole tensor's shape, or None if the value is no tensor."""
    pieces: list[Piece]


class Index:
    def __init__(self, path: str) -> None:
        with open_file(path) as file:
            metadata = mapping(Unpickler(io.BytesIO(file.read())).read_all())
        self.values: dict[str, Sharded] = {}
        self.content: dict[Any, Any] = {}
        try:
            self._read(metadata, os.path.dirname(path))
        except (LookupError, TypeError, ValueError, AttributeError, OverflowError):
            raise Damaged("it is not the metadata of a distributed checkpoint") from None

    def _read(self, metadata: dict[str, Any], folder: str) -> None:
        places = mapping(metadata.get("planner_data"))
        for name, entry in mapping(metadata["state_dict_metadata"]).items():
            fields = mapping(entry)
            self.values[name] = Sharded(sizes_in(fields["size"]) if fields else None, [])
            *outer, last = places.get(name) or _place_of(name)
            level = self.content
            for key in outer:
                level = level.setdefault(key, {})
            level[last] = self.values[name]
        for index, entry in mapping(metadata["storage_data"]).items():
            which, where = mapping(index), mapping(entry)
            if where.get("transform_descriptors"):
                raise Damaged("its shards are compressed or otherwise transformed")
            shard = os.path.join(folder, os.path.basename(where["relative_path"]))
            extent = Extent(shard, *sizes_in((where["offset"], where["length"])))
            self.values[which["fqn"]].pieces.append(Piece(sizes_in(which.get("offset")), extent))

    def shard_sizes(self) -> dict[str, int]:
        sizes: dict[str, int] = {}
        for value in self.values.values():
            for _, (path, start, size, _) in value.pieces:
                name = os.path.basename(path)
                sizes[name] = max(sizes.get(name, 0), start + size)
        return sizes


def _place_of(name: str) -> list[str]:
    return ["optimizer", name] if _OF_OPTIMIZER.match(name) else [name]
