"""Prints a labelled text, such as a prompt, so that its lines and its ends can be seen."""

from rich.console import Console
from rich.text import Text

from ckpteval.core.errors import abridged


def print_field(out: Console, label: str, text: str, longest: int = 1500) -> None:
    text = abridged(text, longest)
    if "\n" in text:
        out.print(f"  {label}:", style="dim")
        out.print("\n".join(f"    | {line}" for line in text.split("\n")))
    else:
        out.print(Text.assemble((f"  {label}: ", "dim"), text))
