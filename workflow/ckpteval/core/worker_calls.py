"""Asks a worker process for what needs torch or transformers, which commands never import.

The process reads its request from standard input, and prints its report as its last line.
"""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Callable
from typing import TypeVar

from ckpteval.core.records import Record, Report

Request = TypeVar("Request", bound=Record)
R = TypeVar("R", bound=Report)


def call(module: str, request: Record, kind: type[R], *, quiet: bool = False) -> R:
    """A `quiet` process gets no GPU, and what it prints is shown only if it fails."""
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    done = subprocess.run(
        [sys.executable, "-P", "-m", f"ckpteval.worker.{module}"],
        input=_as_json(request).encode(),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE if quiet else None,
        env=os.environ | offline | ({"CUDA_VISIBLE_DEVICES": ""} if quiet else {}),
    )
    if done.returncode == -signal.SIGKILL:
        return kind(
            error="its process was killed, probably for using too much memory\n"
            "  run the command on a machine with room for the whole model"
        )
    if done.returncode or not done.stdout.rstrip().endswith(b"}"):
        cause = (done.stderr or b"").decode(errors="replace").strip().rpartition("\n")[2]
        return kind(error=cause or f"its process ended with status {done.returncode}")
    return kind.model_validate(json.loads(done.stdout.splitlines()[-1]))


def serve(kind: type[Request], answer: Callable[[Request], Report]) -> None:
    """Be the process that `call` starts."""
    request = kind.model_validate(json.loads(sys.stdin.buffer.read()))
    reports = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # what users' code prints is then shown, and cannot be taken for the report
    try:
        print(_as_json(answer(request)), file=reports, flush=True)
    except KeyboardInterrupt:  # the command has had Ctrl-C too, and wants no traceback
        sys.exit(130)


def _as_json(record: Record) -> str:
    """Unlike `to_json`, this escapes half a surrogate pair, which users' data may have."""
    return json.dumps(record.model_dump(mode="json"))
