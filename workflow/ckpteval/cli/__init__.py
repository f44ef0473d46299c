"""The `ckpteval` command. Each subcommand imports what it needs, so that --help is quick."""

from ckpteval.cli.app import app
from ckpteval.core.errors import user_errors


def main() -> None:
    from ckpteval.cli import analysis, publishing, running, starting  # noqa: F401 (adds commands)

    with user_errors():
        app(prog_name="ckpteval")
