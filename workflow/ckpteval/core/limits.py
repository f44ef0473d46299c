"""Bounds on users' files, far above real use. docs/configuration.md lists them."""

from typing import Any

import yaml

LARGEST_FILE = 1 << 30
"""Bytes of data that a task uses, after decompression."""
LARGEST_ROW = 64 << 20
MOST_ROWS = 5_000_000
MOST_LINES = 20_000_000
MOST_COLUMNS = 10_000
MOST_SHOTS = 5_000_000
"""Few-shot examples, over all the rows of a task."""
DEEPEST_NESTING = 64
LARGEST_CONFIG = 1 << 20
LARGEST_CHECKPOINT_JSON = 256 << 20
"""A trainer_state.json with a million logged steps takes about 170 MiB."""
LARGEST_SETTINGS = 4 << 20
"""Characters in a config or in a trainer's arguments, with YAML aliases expanded."""
MOST_SETTINGS = 100_000
"""Values in a config or in a trainer's arguments."""


def mebibytes(size: int) -> str:
    return f"{size >> 20:,} MiB"


class YamlPastLimit(yaml.MarkedYAMLError):
    """A YAML file exceeds a limit. `problem` quotes none of the file, so it is safe to show."""


class ModestLoader(yaml.SafeLoader):
    """A YAML loader that limits the expanded size, since aliases can make billions of values."""

    def __init__(self, stream: Any) -> None:
        super().__init__(stream)
        self._values = self._characters = self._depth = self._deepest = 0
        self._anchored: dict[str, tuple[int, int, int]] = {}
        """The values, characters and levels that each anchor stands for."""

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.peek_event()  # type: ignore[no-untyped-call]
        if isinstance(event, yaml.AliasEvent):
            node = super().compose_node(parent, index)
            # An alias of an unfinished anchor is recursive, so it counts as too deep.
            unending = 0, 0, DEEPEST_NESTING + 1
            self._count(*self._anchored.get(str(event.anchor), unending), event.start_mark)
            return node
        values, characters, deepest = self._values, self._characters, self._deepest
        self._deepest = self._depth
        self._count(1, len(getattr(event, "value", "")), 0, event.start_mark)
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        if event.anchor:
            self._anchored[event.anchor] = (
                self._values - values,
                self._characters - characters,
                self._deepest - self._depth,
            )
        self._deepest = max(deepest, self._deepest)
        return node

    def _count(self, values: int, characters: int, levels: int, mark: Any) -> None:
        self._values += values
        self._characters += characters
        self._deepest = max(self._deepest, self._depth + levels)
        if self._deepest > DEEPEST_NESTING:
            problem = f"it is nested more than {DEEPEST_NESTING} deep, or holds itself"
        elif excess := excess_of_settings(self._values, self._characters):
            problem = f"with its aliases written out, {excess}"
        else:
            return
        raise YamlPastLimit(None, None, problem, mark)


def excess_of_settings(values: int, characters: int) -> str | None:
    if values > MOST_SETTINGS:
        return f"it has more than {MOST_SETTINGS:,} values, which is the limit"
    if characters > LARGEST_SETTINGS:
        return f"it holds more than the limit of {mebibytes(LARGEST_SETTINGS)}"
    return None
