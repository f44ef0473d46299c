"""The user's `scorer`: a function of a row and an output, which runs on the stored text."""

import math
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ckpteval.core.digest import digest, digest_files
from ckpteval.core.errors import InputsChanged, UserError, some_of
from ckpteval.tasks.base import Example
from ckpteval.tasks.checker import CallFailed, CallTimedOut, Checker
from ckpteval.tasks.own_code import files_matching
from ckpteval.tasks.user_code import UserFunction

SCORE = "score"
"""The metric of a scorer that returns one number."""


class Scorer:
    def __init__(self, function: str, depends_on: list[str], seconds: float) -> None:
        self._function, self._depends_on, self._seconds = function, depends_on, seconds
        self._checker = Checker(function)
        self._returned: dict[str, Any] = {}
        """What the function has returned, by a digest of its arguments."""

    def files(self) -> list[Path]:
        return [*UserFunction.find(self._function).sources(), *self._data_files()]

    def digest(self) -> str:
        """Check the function without running it, and digest its code and the files it reads."""
        function = UserFunction.find(self._function)
        function.check()
        return digest([function.name, function.digest(), digest_files(self._data_files())])

    @contextmanager
    def checked(self, planned: str, *, keep: bool) -> Iterator[None]:
        """Score within this. `keep` keeps the process and its answers, unless there is an error."""
        try:
            self._require_unchanged(planned)
            try:
                yield
            finally:
                self._require_unchanged(planned)
        except BaseException:
            self.close()
            raise
        if not keep:
            self.close()

    def _require_unchanged(self, planned: str) -> None:
        """Raise if the scorer has been edited, since the result would get the wrong key."""
        try:
            is_same = self.digest() == planned
        except UserError:
            is_same = False
        if not is_same:
            raise InputsChanged("the scorer, or a file that it depends on, has changed")

    def scores(
        self, example: Example, answer: str | None, taken: Collection[str]
    ) -> dict[str, float]:
        """Score one answer. What is not scored is left out. No metric may have a `taken` name.

        Unfinished thinking, which is None, is scored as an empty answer. To leave it out would
        reward a model for never finishing the hard rows.
        """
        where = f"{example['_place']}: the scorer {self._function}"
        try:
            returned = self._call([example["row"], answer or ""])
        except CallFailed as failure:
            slow = "raise the task's `timeout`" if isinstance(failure, CallTimedOut) else ""
            given = "empty, as its thinking is unfinished" if answer is None else f"{answer!r:.200}"
            error = UserError(f"{where} {failure}", f"the output was {given}", slow)
            error.details = failure.details
            raise error from None
        named = returned if isinstance(returned, dict) else {SCORE: returned}
        for name, value in named.items():
            if value is not None and not (isinstance(value, int | float) and math.isfinite(value)):
                raise UserError(
                    f"{where} returned {returned!r:.200}",
                    "it must return a finite number, a bool, None, or a dict of these",
                )
            if name in taken or not name.strip() or {".", "@"} & set(name):
                raise UserError(
                    f'{where} returned a metric named "{name}"',
                    'use a name without "." and "@" that samples.jsonl does not have already',
                )
        return {name: float(value) for name, value in named.items() if value is not None}

    def close(self) -> None:
        self._checker.close()
        self._returned.clear()

    def _call(self, arguments: list[Any]) -> Any:
        if (key := digest(arguments)) not in self._returned:
            self._returned[key] = self._checker.call(arguments, self._seconds)
        return self._returned[key]

    def _data_files(self) -> list[Path]:
        return [file for pattern in self._depends_on for file in files_matching(pattern)]


def deciding_metric(names: Collection[str]) -> str:
    """Name the scorer's metric that says whether an output is right."""
    if SCORE not in names and len(names) > 1:
        raise UserError(
            f"the scorer returns {some_of(names)}, so pass@k and maj@k cannot tell what is right",
            f'return the one that decides as "{SCORE}"',
        )
    return SCORE if SCORE in names or not names else next(iter(names))
