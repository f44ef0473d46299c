"""The files in a result's folder, and how to tell that they are still whole."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import xxhash

from ckpteval.core.errors import UserError
from ckpteval.core.records import Result

RESULT = "result.json"
SAMPLES = "samples.jsonl"
TERMS = "terms.json"


class DamagedFile(UserError, ValueError):
    def __init__(self, path: object) -> None:
        super().__init__(
            f"{path} is damaged or missing",
            "restore it from a backup, or run the workflow to compute its result again",
        )


class StoredResult(Result):
    checksums: dict[str, str] | None = None
    """The checksums of the other files, by name. The first release stored none."""

    def other_files(self) -> list[str]:
        if self.checksums is not None:
            return list(self.checksums)
        return [SAMPLES, TERMS] if any(each.formula for each in self.metrics.values()) else []

    def accepts(self, name: str, content: bytes | None) -> bool:
        if not content:
            return False
        if self.checksums is not None:
            return self.checksums.get(name) == _checksum(content)
        try:
            if name == TERMS:
                return self._has_all_terms(json.loads(content))
            return self._has_all_samples([json.loads(line) for line in content.splitlines()])
        except (ValueError, TypeError, LookupError):
            return False

    def _has_all_terms(self, terms: dict[str, list[Any]]) -> bool:
        return all(len(terms[name]) == m.n for name, m in self.metrics.items() if m.formula)

    def _has_all_samples(self, rows: list[dict[str, Any]]) -> bool:
        sizes = {name: metric.n or 0 for name, metric in self.metrics.items()}
        if self.provenance.definition.get("type") == "lm_eval":  # several tasks share the file
            counts = Counter((row["task"], row["filter"]) for row in rows)
            if any(
                found < min(n for name, n in sizes.items() if name.startswith(f"{task}/"))
                for (task, _), found in counts.items()
                if any(name.startswith(f"{task}/") for name in sizes)
            ):
                return False
        return len(rows) >= max(sizes.values(), default=0)


def contents_of(result: Result, samples: Sequence[Mapping[str, Any]]) -> dict[str, bytes]:
    contents = {}
    if samples:
        lines = "".join(json.dumps(sample, ensure_ascii=False) + "\n" for sample in samples)
        contents[SAMPLES] = lines.encode(errors="backslashreplace")
    if terms := {name: metric.terms for name, metric in result.metrics.items() if metric.terms}:
        contents[TERMS] = json.dumps(terms, separators=(",", ":")).encode()
    checksums = {name: _checksum(content) for name, content in contents.items()}
    fields: dict[str, Any] = vars(result) | {"checksums": checksums}
    stored = StoredResult.model_construct(**fields)
    return contents | {RESULT: stored.model_dump_json(indent=2).encode()}


def _checksum(content: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(content)
