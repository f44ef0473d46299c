"""Bounds on users' files, far above real use. docs/configuration.md lists them."""

from typing import Any

import yaml

LARGEST_FILE = 1 << 30
"""Of data, once unpacked."""
LARGEST_ROW = 64 << 20
LARGEST_CONFIG = 1 << 20
MOST_COLUMNS = 10_000
DEEPEST_NESTING = 64
MOST_YAML_VALUES = 100_000
"""With every alias written out."""


def mebibytes(size: int) -> str:
    return f"{size >> 20:,} MiB"


class ModestLoader(yaml.SafeLoader):
    """A few lines of aliases can stand for billions of values, so they are counted first."""

    def construct_document(self, node: yaml.Node) -> Any:
        waiting, count = [(node, 0)], 0
        while waiting:
            inner, depth = waiting.pop()
            children = [] if isinstance(inner, yaml.ScalarNode) else inner.value
            if isinstance(inner, yaml.MappingNode):
                children = [each for pair in children for each in pair]
            count += len(children)
            if depth > DEEPEST_NESTING:
                problem = f"it is nested more than {DEEPEST_NESTING} deep, or holds itself"
                raise yaml.MarkedYAMLError(None, None, problem, inner.start_mark)
            if count > MOST_YAML_VALUES:
                problem = f"with its aliases, it has more than {MOST_YAML_VALUES:,} values"
                raise yaml.MarkedYAMLError(None, None, problem, inner.start_mark)
            waiting += ((child, depth + 1) for child in children)
        return super().construct_document(node)
