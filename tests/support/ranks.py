"""Running a script as the two ranks of a gloo group, on loopback."""

import os
import socket
import subprocess
import sys
from pathlib import Path


def run_on_two_ranks(*arguments, typed=(b"", b"")):
    """`typed` is what each finds on its stdin."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = str(free.getsockname()[1])
    shared = os.environ | {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": port,
        "WORLD_SIZE": "2",
        "GLOO_SOCKET_IFNAME": "lo",
        "PYTHONPATH": f"{Path(__file__).parents[1]}:{os.environ.get('PYTHONPATH', '')}",
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    }
    ranks = [
        subprocess.Popen(
            [sys.executable, *arguments],
            env=shared | {"RANK": rank, "LOCAL_RANK": rank},
            stdin=subprocess.PIPE,
        )
        for rank in "01"
    ]
    try:
        for rank, text in zip(ranks, typed, strict=True):
            rank.stdin.write(text)
            rank.stdin.close()
        assert [rank.wait(400) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
