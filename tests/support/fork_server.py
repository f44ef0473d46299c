"""Starts `ckpteval` and `snakemake` by forking a process that has imported their libraries.

Importing Snakemake, pandas and pydantic takes two of the three seconds of a small run. All else is
as in a shell: the command has a process of its own, and Snakemake starts its jobs as usual.
"""

import atexit
import functools
import gc
import importlib
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
import tempfile

PRELOADED = (
    "ckpteval.cli",
    "ckpteval.tasks",
    "ckpteval.config.schema",
    "smart_open",
    "snakemake.cli",
    "snakemake.report.html_reporter",
)
PROGRAMS = ("ckpteval", "snakemake")
LONGEST_MESSAGE = 1 << 17
FIRST_ENVIRONMENT = dict(os.environ)  # before any test has changed it


@functools.cache
def _server():
    """The server ends when this process does, since that closes the socket."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    # Python's streams remember what they were opened on, so they must start as a pipe here too.
    streams = {"stdin": theirs, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-P", __file__], cwd="/", env=FIRST_ENVIRONMENT, **streams
        )
    assert ours.recv(LONGEST_MESSAGE), process.stdout.read().decode()
    atexit.register(process.communicate)
    atexit.register(ours.close)
    return ours


def run(words, cwd, env, timeout):
    """Like `subprocess.run`, with stdout and stderr as one text."""
    server, (output, input_) = _server(), os.pipe()
    socket.send_fds(server, [json.dumps([list(map(str, words)), str(cwd), env]).encode()], [input_])
    os.close(input_)
    pid = int(server.recv(LONGEST_MESSAGE))
    try:
        text = subprocess.check_output(["cat"], stdin=output, text=True, timeout=timeout)
    except BaseException:
        os.kill(pid, signal.SIGKILL)
        raise
    finally:
        os.close(output)
        status = int(server.recv(LONGEST_MESSAGE))
    return subprocess.CompletedProcess(words, status, text)


def _serve():
    """Returns only in a forked child, with the command that it is to run."""
    with socket.socket(fileno=os.dup(0)) as client:
        client.send(b"ready")
        while True:
            request, pipes, *_ = socket.recv_fds(client, LONGEST_MESSAGE, 1)
            if not request:
                sys.exit()
            if (pid := os.fork()) == 0:
                return *json.loads(request), pipes[0]
            os.close(pipes[0])
            client.send(b"%d" % pid)
            client.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))


def _set_environment(env):
    os.environ.clear()
    os.environ.update(env)
    tempfile.tempdir = None


def _become_module(program, words, env):
    """Stands in for `os.execve`, by which `ckpteval run` becomes `python -m snakemake`."""
    assert words[:2] == [sys.executable, "-m"]
    _set_environment(env)
    sys.argv = words[2:]
    sys.path.insert(0, os.getcwd())
    runpy.run_module(words[2], run_name="__main__", alter_sys=True)
    sys.exit()


def main():
    for name in PRELOADED:
        importlib.import_module(name)
    gc.freeze()
    sys.argv, cwd, env, pipe = _serve()
    with open(os.devnull) as nothing:
        for source, target in ((nothing.fileno(), 0), (pipe, 1), (pipe, 2)):
            os.dup2(source, target)
    os.close(pipe)
    os.chdir(cwd)
    _set_environment(env)
    os.execve = _become_module
    sys.exit(sys.modules[f"{sys.argv[0]}.cli"].main())


if __name__ == "__main__":
    main()
