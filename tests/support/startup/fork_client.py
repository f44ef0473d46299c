"""Has one of ckpteval's processes run by support/fork_server.py, and stands in for it meanwhile.

Every Python process of the tests imports this, so it imports almost nothing itself.
"""

import os
import sys

FOLDER_VARIABLE = "CKPTEVAL_TEST_FORK_SERVERS"
HOOK_VARIABLE = "CKPTEVAL_TEST_IN_WORKERS"
NO_TORCH_VARIABLE = "CKPTEVAL_TEST_WORKERS_IMPORT_TORCH"
LAUNCH = "ckpteval/worker/launch.py"
PROGRAMS = {
    "/bin/ckpteval": "controller",
    "/bin/snakemake": "controller",
    "-m snakemake": "controller",
    "-m ckpteval.control.snakemake_api": "controller",
    "import ckpteval.tasks.checker as m; m.main()": "worker",
    "-m ckpteval.worker.earlier_tokens": "torch",
    "-m ckpteval.worker.save": "torch",
    "-m ckpteval.worker.trial": "torch",
    "-m ckpteval.tasks.harness.building": "harness",
    "-m lm_eval": "harness",
    "from ckpteval.results.publishing.sender import main; main()": "sender",
}
# Python, the loader and the libraries read these variables as they start.
READ_AT_START = ("PYTHON", "LD_", "LANG", "LC_", "TZ", "TORCH_", "TRANSFORMERS_", "SLURM_JOB_ID")
READ_AT_START += ("HF_HUB_", "HF_HOME", "HF_ENDPOINT", "HF_DATASETS_")
INHERITED = ("Umask", "Uid", "Gid", "CapEff", "Cpus_allowed")


def circumstances():
    """A fork cannot take these on, so a process in which they differ runs by itself."""
    with open("/proc/self/status") as status, open("/proc/self/limits") as limits:
        kernel = [line for line in status if line.startswith(INHERITED)] + list(limits)
    spaces = [os.readlink(f"/proc/self/ns/{name}") for name in ("net", "mnt", "user")]
    variables = {name: text for name, text in os.environ.items() if name.startswith(READ_AT_START)}
    return [sys.prefix, kernel, spaces, variables]


def program():
    """Split Python's command line into "-m", "-c" or "", what it runs, and the arguments."""
    words = ["-c" if word == "-Pc" else word for word in sys.orig_argv[1:]]
    words = words[words[:1] == ["-P"] :] or [""]
    if words[0] in ("-m", "-c"):
        return words[0], words[1], words[2:]
    return "", words[0], words[1:]


def _server_name():
    option, target, arguments = program()
    if not target.endswith(LAUNCH):
        started = f"{option} {target}"
        return next((name for end, name in PROGRAMS.items() if started.endswith(end)), None)
    if NO_TORCH_VARIABLE in os.environ:
        return "worker"
    if arguments[0].startswith("--"):
        return {"--doctor": "torch", "--judge": "worker"}.get(arguments[0])
    import json

    try:
        with open(arguments[0], "rb") as file:
            types = {task["settings"]["type"] for task in json.load(file)["tasks"].values()}
    except (OSError, ValueError, LookupError):  # the worker is to report a damaged file
        return "worker"
    if "lm_eval" in types:
        return "harness"
    # A worker behaves otherwise once torch is there, so only jobs that would import it get it.
    return "worker" if types <= {"python", "command", "logged"} else "torch"


def hand_over():
    """Return if this process is to run by itself. Otherwise end as the forked one does."""
    if FOLDER_VARIABLE not in os.environ or not (name := _server_name()):
        return
    import contextlib
    import marshal
    import signal
    import socket

    listed = map(int, os.listdir("/proc/self/fd"))
    files = [number for number in listed if os.path.lexists(f"/proc/self/fd/{number}")]
    passed_on = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
    request = {
        "circumstances": circumstances(),
        "words": sys.orig_argv,
        "safe_path": bool(sys.flags.safe_path),
        "folder": os.getcwd(),
        "environment": dict(os.environ),
        "files": files,
        "ignored": {int(each): signal.getsignal(each) == signal.SIG_IGN for each in passed_on},
    }
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as server:
        try:
            server.connect(os.path.join(os.environ[FOLDER_VARIABLE], name))
            socket.send_fds(server, [marshal.dumps(request)], files)
            pid = int(server.recv(32))
        except (OSError, ValueError):  # there is no such server, or it has declined
            return

        def pass_on(number, _):
            with contextlib.suppress(ProcessLookupError):
                os.killpg(pid, number)

        for number in passed_on:
            signal.signal(number, pass_on)
        for number in files:
            os.close(number)
        status = int(server.recv(32) or -signal.SIGKILL)
    if status < 0:
        with contextlib.suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status)


def run_worker_hook():
    """See `Project.in_workers`."""
    if HOOK_VARIABLE in os.environ and program()[1].endswith(LAUNCH):
        with open(os.environ[HOOK_VARIABLE]) as file:
            exec(compile(file.read(), file.name, "exec"), {"sys": sys})
