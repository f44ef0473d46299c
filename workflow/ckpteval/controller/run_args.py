"""A run's arguments as the cells of a table."""

import json
from typing import Any


def flattened(arguments: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """One cell's worth for each name: nested names are joined by dots, and lists become JSON."""
    cells: dict[str, Any] = {}
    for name, value in arguments.items():
        if isinstance(value, dict):
            cells |= flattened(value, f"{prefix}{name}.")
        else:
            cells[prefix + name] = json.dumps(value) if isinstance(value, list) else value
    return cells
