"""`--set tasks.arc.limit=4`: changing one key of a config from the command line."""

import re
from typing import Any

from ckpteval.core.errors import UserError


def split_override(text: str) -> tuple[str, str]:
    """Return the dotted key and the value's text. `checkpoints[0]` becomes `checkpoints.0`."""
    key, equals, value = text.partition("=")
    key = re.sub(r"\[(\d+)\]", r".\1", key.strip())
    if not equals or not all(key.split(".")):
        raise UserError(f"--set {key}: write it as KEY=VALUE, such as --set tasks.arc.limit=4")
    return key, value


def with_value(node: Any, key: str, value: Any) -> Any:
    """Return a copy of `node` with the value at a dotted key. A mapping's null deletes the key."""
    first, _, rest = key.partition(".")
    if not key:
        return value
    if isinstance(node, list) or (first.isdecimal() and not _has(node, first)):
        items = list(node) if isinstance(node, list) else [node] * (node is not None)
        if not first.isdecimal() and len(items) == 1:  # one source needs no index
            first, rest = "0", key
        if not first.isdecimal() or int(first) > len(items):
            raise UserError(f'"{first}" is not an index of a list that has {len(items)} items')
        index = int(first)
        item = items[index] if index < len(items) else None
        # A source may be written as its path alone.
        item = {"path": item} if isinstance(item, str) and rest else item
        return [*items[:index], with_value(item, rest, value), *items[index + 1 :]]
    mapping = {"path": node} if isinstance(node, str) else node if isinstance(node, dict) else {}
    mapping = {str(name): each for name, each in mapping.items()}
    # A name may have dots of its own, as a task `gsm8k.cot` has.
    known = (name for name in mapping if f"{key}.".startswith(f"{name}."))
    name = max(known, key=len, default=first)
    if name == key and value is None:
        return {other: each for other, each in mapping.items() if other != name}
    return mapping | {name: with_value(mapping.get(name), key[len(name) + 1 :], value)}


def _has(node: Any, name: str) -> bool:
    return isinstance(node, dict) and name in map(str, node)
