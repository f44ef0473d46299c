"""Whether two texts give the same mathematical answer, by math-verify."""

import atexit
import logging
import re
import signal
from functools import lru_cache
from typing import Any

from ckpteval.core.errors import UserError
from ckpteval.tasks.checker import CallFailed, CallTimedOut, Checker, ProcessEnded

log = logging.getLogger(__name__)

SECONDS = 5.0
"""The CPU time for one comparison. SymPy never finishes with some answers, such as 9^{9^{9^9}}."""

_LONGEST_WAIT = 600.0
_DELIMITED = re.compile(r"####|\\boxed|\\fbox|(?<!\\)\$|\\[(\[]|\n")
_WORD = re.compile(r"(?<![\\a-zA-Z])[a-zA-Z]{3,}")
_checker = Checker(f"{__name__}:compare")
atexit.register(_checker.close)


@lru_cache(maxsize=1 << 14)
def are_equal(target: str, answer: str) -> bool | None:
    """Compare two texts that `as_target` and `as_answer` gave. None means that time ran out."""
    try:
        return bool(_checker.call([target, answer, SECONDS], _LONGEST_WAIT))
    except (ProcessEnded, CallTimedOut):
        log.warning("math-verify gave up on an answer after %g s: %.200r", SECONDS, answer[-200:])
        return None
    except CallFailed as error:
        raise UserError(f"math-verify {error}") from None


def as_target(text: str) -> str:
    r"""Put a bare formula in a box. Outside one, math-verify reads `2\pi` as 2."""
    text = text.strip()
    return text if _DELIMITED.search(text) else f"\\boxed{{{text}}}"


def as_answer(text: str) -> str:
    """Treat an output like a target if it is only a formula. Prose is searched for its answer."""
    has_words = _WORD.search(re.sub(r"\\(text\w*|mathrm|begin|end)\{[^}]*\}", "", text))
    is_prose = has_words and not text.strip().isalpha()
    return text if is_prose or not text.strip() else as_target(text.strip().removesuffix("."))


def compare(target: str, answer: str, seconds: float) -> bool:
    """Compare in the child process, which the kernel ends after `seconds` of CPU time.

    The limit is on CPU time so that a busy machine gives the same scores as an idle one.
    """
    from math_verify import verify

    _parsed(r"\boxed{x}")  # the first call loads the grammar, which must not count
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        return bool(verify(_parsed(target), _parsed(answer), timeout_seconds=None))
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


@lru_cache(maxsize=1024)
def _parsed(text: str) -> Any:
    from math_verify import parse

    logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns that it has no time limit
    return parse(text, parsing_timeout=None)
