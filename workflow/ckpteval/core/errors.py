"""Errors whose message is all that the user needs, so they are shown without a traceback."""

import difflib
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

# Control characters but for tab and newline, overrides of the text's direction, and surrogates.
_STEERING = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_NEAR = 0.6


class UserError(Exception):
    """Bad input. The message says where it is, what was found and what to do."""

    details = ""
    """Further text that is too long for the message. It goes to a log."""

    def __init__(self, problem: str, *hints: str) -> None:
        super().__init__("\n  ".join((problem, *filter(None, hints))))


class Unsuited(UserError):
    def __init__(self, needed: str, found: str) -> None:
        super().__init__(
            f"needs {needed}, and this model is a {found}",
            "name the tasks that suit it under the source's `tasks`",
        )


class InputsChanged(Exception):
    """Files changed after the job was planned. Nothing failed: the work is planned again."""


def install_command(extra: str) -> str:
    return f'pip install ".[{extra}]" in the ckpteval checkout, or "ckpteval[{extra}] @ git+URL"'


def missing_extra(what: str, extra: str) -> UserError:
    remedy = f"install it with: {install_command(extra)}"
    return UserError(f"{what} needs the {extra} extra", remedy)


def out_of_memory() -> UserError:
    return UserError(
        "there is not enough memory for this",
        "use fewer rows with `limit`, or allow this command more memory (see `ulimit -a`)",
    )


def printable(text: str) -> str:
    """Escape the characters that could control a terminal, as in \\x1b."""
    return _STEERING.sub(lambda match: ascii(match[0])[1:-1], text)


def _exit_with(error: Exception) -> None:
    sys.stdout.flush()
    print(printable(f"error: {error}"), file=sys.stderr, flush=True)
    sys.exit(1)


@contextmanager
def user_errors() -> Iterator[None]:
    """On an error that the user can fix, print its message without a traceback and exit."""
    try:
        yield
    except UserError as error:
        _exit_with(error)
    except MemoryError:
        _exit_with(out_of_memory())
    except OSError as error:
        _exit_with(UserError(f"{error.filename or 'a file'}: {error.strerror or error}"))


def did_you_mean(name: object, known: Iterable[str]) -> str:
    """Name the nearest known word, or all of them where none is near."""
    choices = sorted(known)
    nearest = difflib.get_close_matches(str(name)[:200].lower(), choices, n=1, cutoff=_NEAR)
    return f'did you mean "{nearest[0]}"?' if nearest else f"choose from: {some_of(choices, 30)}"


def some_of(items: Iterable[object], limit: int = 6) -> str:
    names = [str(item) for item in items]
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more


def abridged(text: str, longest: int) -> str:
    half = longest // 2
    return text if len(text) <= longest else f"{text[:half]} [...] {text[-half:]}"


def misfits(missing: Iterable[str], unexpected: Iterable[str], misshapen: Iterable[str]) -> str:
    """Describe how saved weights differ from a model's. The text is empty if they fit."""
    kinds = {"missing": missing, "unexpected": unexpected, "wrongly shaped": misshapen}
    found = {kind: sorted(names) for kind, names in kinds.items()}
    return "; ".join(
        f"{count(len(k), f'{kind} key')} ({some_of(k, 4)})" for kind, k in found.items() if k
    )


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(1, seconds):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"
