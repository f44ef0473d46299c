"""The subcommand that writes a checkpoint for use elsewhere."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from ckpteval.cli.app import CHECKPOINT, ConfigFile, Overrides, app, load_project
from ckpteval.core.errors import printable


class Dtype(StrEnum):
    FLOAT32 = "float32"
    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"
    FLOAT64 = "float64"


@app.command()
def save(
    config: ConfigFile,
    checkpoint: Annotated[str, typer.Argument(metavar="RUN@STEP", help=CHECKPOINT)],
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty folder.")],
    dtype: Annotated[Dtype | None, typer.Option(help="Convert the weights to this dtype.")] = None,
    overrides: Overrides = None,
) -> None:
    """Write a checkpoint as a folder that `from_pretrained` loads.

    The weights are merged, converted or averaged as needed, and the tokenizer is included.
    """
    from ckpteval.control import saving

    project = load_project(config, overrides)
    for line in saving.save(project, checkpoint, folder, dtype and dtype.value):
        print(printable(line))
