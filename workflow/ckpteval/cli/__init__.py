"""The `ckpteval` command. Each subcommand imports what it needs, so that --help is quick."""

from ckpteval.cli import analysis, running, saving, starting
from ckpteval.cli.app import app
from ckpteval.core.errors import user_errors

__all__ = ["analysis", "app", "main", "running", "saving", "starting"]


def main() -> None:
    with user_errors():
        app(prog_name="ckpteval")
