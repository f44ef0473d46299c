"""Lines, warnings and tables."""

import io
import re
import sys
import time
from functools import cache
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ckpteval.core.files import read_if_present


@cache
def console(*, stderr: bool = False) -> Console:
    if isinstance(sys.stdout, io.TextIOWrapper):  # users' text, in a locale that lacks its letters
        sys.stdout.reconfigure(errors="backslashreplace")
    made = Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)
    if not made.is_terminal:
        made.width = 160
    return made


def say(text: str, style: str | None = None) -> None:
    console(stderr=True).print(text, style=style)


def announce(text: str) -> None:
    say(f"[{time.strftime('%Y-%m-%d %H:%M:%S')}] {text}")


def warn(text: str) -> None:
    say(f"warning: {text}", "yellow")


def explain_unfinished(*logs: Path) -> None:
    """Show the end of the first of these logs that has anything in it."""
    for log in logs:
        lines = (read_if_present(log) or b"").decode(errors="replace").strip().splitlines()
        if (
            ending := [line for line in lines if re.search("(?i)error|left for", line)][-4:]
            or lines[-4:]
        ):
            say("\n  ".join([f"error: a job did not finish its work. From {log}:", *ending]), "red")
            return


def new_table(*headers: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for index, header in enumerate(headers):
        table.add_column(Text(header), justify="right" if index else "left", overflow="fold")
    return table
