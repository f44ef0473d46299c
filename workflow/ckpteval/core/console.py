"""Terminal output: messages, warnings and tables."""

import io
import re
import sys
import time
from collections.abc import Iterable
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.segment import Segment
from rich.table import Table
from rich.text import Text

from ckpteval.core.errors import printable
from ckpteval.core.files import read_if_present, refresh


class _Console(Console):
    """A rich console that escapes control characters, so users' text cannot steer the terminal."""

    def render_str(self, text: str, **options: Any) -> Text:
        """Escape plain strings before rich measures their width."""
        return super().render_str(printable(text), **options)

    def render(self, *arguments: Any, **options: Any) -> Iterable[Segment]:
        """Escape text that was already styled, which bypasses `render_str`."""
        for each in super().render(*arguments, **options):
            yield each if each.control else Segment(printable(each.text), each.style)


@cache
def console(*, stderr: bool = False) -> Console:
    if isinstance(sys.stdout, io.TextIOWrapper):  # the locale may be unable to encode users' text
        sys.stdout.reconfigure(errors="backslashreplace")
    made = _Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)
    if not made.is_terminal:
        made.width = 160
    return made


def say(text: str, style: str | None = None) -> None:
    console(stderr=True).print(text, style=style)


def announce(text: str) -> None:
    say(f"[{time.strftime('%Y-%m-%d %H:%M:%S')}] {text}")


def warn(text: str) -> None:
    say(f"warning: {text}", "yellow")


warn_once = lru_cache(maxsize=256)(warn)


def explain_unfinished(*logs: Path) -> None:
    for log in logs:
        if errors := errors_in(log):
            say("\n  ".join([f"error: a job did not finish its work. From {log}:", *errors]), "red")
            return


def errors_in(log: Path) -> list[str]:
    """Return the log's last few distinct errors with their hints, or else its last lines."""
    refresh(log.parent)
    text = (read_if_present(log) or b"").decode(errors="replace").strip()
    text = re.sub(r"(?m)^\d\d:\d\d:\d\d ", "", text)
    errors = re.findall(r"(?im)^error: .*(?:\n  .*)*|^.*(?:error|left for).*", text)
    return "\n".join(list(dict.fromkeys(errors))[-4:]).splitlines() or text.splitlines()[-4:]


def new_table(*headers: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for index, header in enumerate(headers):
        table.add_column(header, justify="right" if index else "left", overflow="fold")
    return table
