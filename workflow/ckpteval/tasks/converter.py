"""The program that `model.convert` names. The controller checks it, and jobs run it."""

from collections.abc import Sequence

from ckpteval.tasks.programs import Program

FIELDS = ("checkpoint", "out", "run", "run_dir", "step")


def converter(words: Sequence[str]) -> Program:
    return Program(words, "model.convert", lines_shown=5)
