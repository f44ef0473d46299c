"""Runs ckpteval's processes by forking one that has already imported their libraries.

Imports take most of a small run's time: 2 s for Snakemake, and 6 s for a worker. Whatever starts
such a process still gets a child, startup/fork_client.py, which hands its arguments, environment
and open files to a server here, passes signals on, and ends as the forked process does.

The forked process has another pid and another parent. A test to which that matters is marked
`unforked`, or passes `forked=False` to `Project.start`. No `slow` test is forked.
"""

import atexit
import contextlib
import fcntl
import gc
import importlib
import marshal
import os
import runpy
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import traceback

import fork_client

WORKER = ("ckpteval.worker.supervisor",)
TORCH = (
    *WORKER,
    "transformers.modeling_utils",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.llama.modeling_llama",
    "ckpteval.worker.engine.language",
)
# Each server imports its modules when it is first asked, so a run of a few tests pays for no more.
PRELOADED = {
    "controller": (
        "ckpteval.cli",
        "ckpteval.control.commands",
        "ckpteval.control.pipeline",
        "smart_open",
        "snakemake.cli",
        "snakemake.report.html_reporter",
    ),
    "worker": WORKER,
    "torch": TORCH,
    "harness": (*TORCH, "datasets", "lm_eval.evaluator", "lm_eval.tasks", "lm_eval.api.task"),
    "sender": ("ckpteval.results.publishing.sender", "wandb"),
}
LONGEST_MESSAGE = 1 << 17
MOST_FILES = 200


@contextlib.contextmanager
def started():
    """Yield the folder of the servers' sockets. The servers end when this process does."""
    folder = tempfile.mkdtemp(prefix="ckpteval-forks-", dir="/tmp")  # a socket's path must be short
    # Python's streams remember what they were opened on, and a pipe's suit any file.
    streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    command = [sys.executable, "-P", __file__, folder]
    with subprocess.Popen(command, cwd="/", start_new_session=True, **streams) as process:
        assert (said := process.stdout.readline()) == b"ready\n", said + process.stdout.read()
        try:
            yield folder
        finally:
            shutil.rmtree(folder)


def _preload(name):
    if name == "sender":
        from ckpteval.trackers.wandb import _QUIET

        os.environ.update(_QUIET, WANDB_ERROR_REPORTING="false")
    elif name != "controller":
        from ckpteval.worker.environment import _DEFAULTS

        os.environ.update(_DEFAULTS)  # as a job does before it imports torch
    gc.disable()
    for module in PRELOADED[name]:
        importlib.import_module(module)
    gc.freeze()
    gc.enable()


def _serve(name, listener):
    ours, is_loaded = fork_client.circumstances(), False
    while listener in select.select([listener, sys.stdin], [], [])[0]:
        if not is_loaded:
            _preload(name)
            is_loaded = True
        with listener.accept()[0] as client:
            if os.fork() == 0:
                listener.close()
                _end_after(_answer, client, ours)
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass


def _answer(client, ours):
    message, files, *_ = socket.recv_fds(client, LONGEST_MESSAGE, MOST_FILES)
    request = marshal.loads(message)
    if request["circumstances"] != ours:
        return
    if (pid := os.fork()) == 0:
        os.setsid()
        client.send(b"%d" % os.getpid())
        client.close()
        _become(request, files)
        _end_after(_run, request["safe_path"])
    for file in files:
        os.close(file)

    def end_with_the_client():
        with contextlib.suppress(OSError):
            client.recv(1)
            if not has_ended.is_set():
                os.killpg(pid, signal.SIGKILL)

    has_ended = threading.Event()
    threading.Thread(target=end_with_the_client, daemon=True).start()
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    has_ended.set()
    client.send(b"%d" % status)


def _become(request, files):
    copies = [fcntl.fcntl(file, fcntl.F_DUPFD, max(request["files"]) + 1) for file in files]
    for file in files:
        os.close(file)
    for copy, number in zip(copies, request["files"], strict=True):
        os.dup2(copy, number)
        os.close(copy)
    sys.stdout.reconfigure(line_buffering=os.isatty(1))
    for number, is_ignored in request["ignored"].items():
        default = signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL
        signal.signal(number, signal.SIG_IGN if is_ignored else default)
    os.chdir(request["folder"])
    os.environ.clear()
    os.environ.update(request["environment"])
    tempfile.tempdir = None
    sys.orig_argv = request["words"]


def _run(safe_path):
    option, target, arguments = fork_client.program()
    sys.argv = [option or target, *arguments]
    fork_client.run_worker_hook()
    if not safe_path:
        sys.path.insert(0, os.getcwd() if option else os.path.dirname(target))
    if option == "-c":
        exec(target, {"__name__": "__main__"})
    elif option == "-m":
        if target.startswith("ckpteval."):  # runpy warns of a module that is imported already
            sys.modules.pop(target, None)
        runpy.run_module(target, run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(target, run_name="__main__")


def _end_after(function, *arguments):
    """End as Python does, but without freeing the modules one by one."""
    status = 0
    try:
        function(*arguments)
    except SystemExit as error:
        status = error.code or 0
        if not isinstance(status, int):
            print(status, file=sys.stderr)
            status = 1
    except BaseException:
        traceback.print_exc()
        status = 1
    finally:
        try:
            if function is _run:
                threading._shutdown()
                atexit._run_exitfuncs()
                sys.stdout.flush()
                sys.stderr.flush()
        finally:
            os._exit(status)


def main(folder):
    names = list(PRELOADED)
    if os.path.exists("/dev/nvidiactl"):  # CUDA may not be usable in a fork
        names = [name for name in names if TORCH[-1] not in PRELOADED[name]]
    for name in names:
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
            listener.bind(os.path.join(folder, name))
            listener.listen()
            if os.fork() == 0:
                _end_after(_serve, name, listener)
    print("ready", flush=True)
    for _ in names:
        os.wait()


if __name__ == "__main__":
    main(sys.argv[1])
