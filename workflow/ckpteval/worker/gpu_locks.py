"""Lets jobs take turns on this machine's GPUs, where no scheduler assigns them."""

import contextlib
import logging
import os
import tempfile
import time
from pathlib import Path

from ckpteval.core.gpus import identify
from ckpteval.core.locks import Lock
from ckpteval.core.names import safe_name

log = logging.getLogger(__name__)


def take_gpus(devices: list[str], wanted: int, stack: contextlib.ExitStack) -> list[str]:
    """Wait for `wanted` free GPUs and lock them. Taking all or none avoids deadlocks."""
    folder = Path(tempfile.gettempdir(), f"ckpteval-{os.getuid()}")
    locks = {each: Lock(folder / f"gpu-{safe_name(identify(each).identity)}") for each in devices}
    wanted = min(wanted, len({lock.path for lock in locks.values()}))
    waited = False
    while True:
        taken: list[str] = []
        with Lock(folder / "choosing"):
            for device, lock in locks.items():
                if len(taken) < wanted and lock.acquire():
                    taken.append(device)
            for device in taken:
                if len(taken) == wanted:
                    stack.callback(locks[device].release)
                else:
                    locks[device].release()
        if len(taken) == wanted:
            return taken
        if not waited:
            log.info("waiting for a free GPU")
        waited = True
        time.sleep(0.5)
