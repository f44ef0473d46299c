"""Every use of Snakemake's internals, and of its Slurm plugin's. Check this file at an upgrade.

Run as a program, it is the Snakemake of `ckpteval run`, or one that runs a controller's jobs.
"""

import atexit
import gc
import inspect
import json
import logging
import os
import re
import shlex
import sys
import threading
from collections.abc import Callable, Collection
from functools import partial, wraps
from typing import Any

from ckpteval import SNAKEFILE
from ckpteval.core.console import say
from ckpteval.core.errors import printable

TARGETS_VARIABLE = "CKPTEVAL_TARGETS"
WHOLE_VARIABLE = "CKPTEVAL_WHOLE_WORKFLOW"
interrupted = threading.Event()
"""Set once Ctrl-C has made Snakemake cancel its jobs."""
_OPENING_LINE = re.compile("Using .* for setting default command|Assuming unrestricted shared")
_WORKFLOW_FOLDER = os.path.join(os.path.dirname(SNAKEFILE), "workflow")


def is_executing(workflow: Any) -> bool:
    """False under --lint, --report and the like. It is known once the Snakefiles are parsed."""
    return workflow.execution_settings is not None and workflow.executor_plugin is not None


def add_handlers(
    workflow: Any, start: Callable[[], None], finish: Callable[..., None], *, with_users: bool
) -> None:
    """Snakemake ignores a module's `onsuccess:`, and has room for only one of each handler."""

    def in_turn(ours: Callable[[], None], users: Callable[[Any], None], log: Any) -> None:
        try:
            ours()
        finally:
            if with_users:
                users(log)

    workflow._onstart = partial(in_turn, start, workflow._onstart)
    workflow._onsuccess = partial(in_turn, partial(finish, jobs_failed=False), workflow._onsuccess)
    workflow._onerror = partial(in_turn, partial(finish, jobs_failed=True), workflow._onerror)


def before_retry(workflow: Any, attempts_used: Callable[[list[str], int, int], int]) -> None:
    """Have `attempts_used(outputs, attempt, retries)` say how many of a job's attempts count."""
    from snakemake.scheduling.job_scheduler import JobScheduler

    handle_error = inspect.unwrap(JobScheduler._handle_error)

    @wraps(handle_error)
    def count_first(scheduler: Any, job: Any, *arguments: Any, **options: Any) -> None:
        if scheduler.workflow is workflow and not job.is_group():
            job.attempt = attempts_used(list(map(str, job.output)), job.attempt, job.restart_times)
        handle_error(scheduler, job, *arguments, **options)

    JobScheduler._handle_error = count_first


def avoid_delays(workflow: Any) -> None:
    # `run:` rules then share this process, in place of a new Snakemake for each.
    workflow.execution_settings.use_threads = True
    # Snakemake's exit waits a second for the timer of its default limit on submissions,
    # and then for a garbage collection that frees nothing of use.
    limit = workflow.scheduling_settings.max_jobs_per_timespan
    if workflow.local_exec and limit and (limit.max_jobs, limit.timespan) == (100, 1):
        workflow.scheduling_settings.max_jobs_per_timespan = None
    atexit.register(gc.freeze)


def force(workflow: Any, file: str) -> None:
    workflow.dag.forcefiles.add(file)


def withhold_config(workflow: Any, secret_keys: Collection[str]) -> None:
    """Keep the config out of the jobs' command lines. Jobs are told all by their own files.

    A bad edit would otherwise kill the queued jobs, and `squeue` would show a tracker's password.
    """
    settings = workflow.config_settings
    settings.configfiles = []
    given = settings.config_args or ()
    settings.config_args = [each for each in given if each.partition("=")[0] not in secret_keys]


def replace_slurm_executor(workflow: Any, executor: type, gpus: Callable[[Any], str]) -> None:
    """Call it before Snakemake creates its executor. `gpus` gives a job's options for sbatch."""
    import snakemake_executor_plugin_slurm as plugin

    plugin.set_gres_string = gpus
    # Naming the default partition would override SBATCH_PARTITION and the site's own routing.
    plugin.get_default_partition = lambda job, logger: ""
    workflow.executor_plugin.executor = executor


def withhold_variables(names: Callable[[], Collection[str]]) -> None:
    """Run sbatch without these variables, since Slurm stores the environment of each job."""
    import snakemake_executor_plugin_slurm as plugin

    command = inspect.unwrap(plugin.get_submit_command)

    @wraps(command)
    def without_them(*arguments: Any, **options: Any) -> str:
        unset = "".join(f"unset {shlex.quote(name)}; " for name in sorted(names()))
        return f"{unset}{command(*arguments, **options)}"

    plugin.get_submit_command = without_them


def stop_submitting(executor: Any) -> None:
    executor._job_submission_executor.shutdown(cancel_futures=True)


def clusters_in_use(executor: Any) -> list[str]:
    return sorted(executor._submitted_job_clusters)


class _Printable(logging.Formatter):
    def __init__(self, inner: logging.Formatter) -> None:
        self._inner = inner

    def format(self, record: logging.LogRecord) -> str:
        return printable(self._inner.format(record) or "")


def keep_log_printable() -> None:
    """Snakemake quotes run names and errors, which must not steer the terminal."""
    from snakemake.logging import logger

    for handler in logger.handlers:
        if handler.formatter and not isinstance(handler.formatter, _Printable):
            handler.setFormatter(_Printable(handler.formatter))


def hide_chatter(workflow: Any) -> None:
    """Under our profiles, keep Snakemake's notes about our rules off the terminal.

    They still go to its log file. Its warnings and errors, and a user's own rules, still show.
    After Ctrl-C its errors do not, since they only say that the jobs have ended.
    """
    from snakemake.logging import logger

    settings = workflow.output_settings
    is_ours = "PROGRESS" in {each.name for each in settings.quiet or ()}
    if not is_ours or settings.verbose or settings.dryrun or settings.printshellcmds:
        return

    def is_shown(handler: Any, record: logging.LogRecord) -> bool:
        if not settings.stdout:
            handler.stream = sys.stderr  # a progress bar replaces it, to print lines above itself
        if str(record.msg).startswith("Terminating processes on user request"):
            interrupted.set()
            say("Stopping the jobs. The results so far are kept.")
        if interrupted.is_set() and record.levelno >= logging.ERROR:
            return False
        if record.levelno > logging.INFO or not is_executing(workflow):
            return True
        name = getattr(record, "rule_name", None)
        return name is not None and not _is_our_rule(workflow.get_rule(name))

    for handler in logger.handlers:
        if handler.name == "DefaultStreamHandler":
            handler.addFilter(partial(is_shown, handler))


def _is_our_rule(rule: Any) -> bool:
    return os.path.realpath(str(rule.snakefile)).startswith(
        os.path.realpath(_WORKFLOW_FOLDER) + "/"
    )


def _run_whole_workflow(arguments: list[str]) -> None:
    """Be `snakemake`, without the lines that it prints before it reads our Snakefile."""
    from snakemake import cli
    from snakemake.logging import logger

    def is_shown(text: object) -> bool:
        return "--verbose" in arguments or not _OPENING_LINE.match(str(text))

    def print_if_shown(text: object = "", *more: Any, **options: Any) -> None:
        if is_shown(text):
            print(text, *more, **options)

    vars(cli)["print"] = print_if_shown
    logger.addFilter(lambda record: is_shown(record.msg))
    try:
        cli.main(arguments)
    except KeyboardInterrupt:  # Snakemake catches it only while it waits for its jobs
        sys.exit(130)


def main(arguments: list[str]) -> int:
    """Run Snakemake on the given targets alone. Without any, print what its options come to."""
    from snakemake import cli

    parser, args = cli.parse_args(arguments)
    if TARGETS_VARIABLE not in os.environ:
        print(json.dumps([args.executor, args.cores, args.jobs, bool(args.dryrun or args.targets)]))
        return 0
    args.targets = json.loads(os.environ.pop(TARGETS_VARIABLE))
    args.target_files_omit_workdir_adjustment = True
    # These options would add a user's own rules to the targets.
    args.forcerun = args.until = args.prioritize = frozenset()
    return int(not cli.args_to_api(args, parser))


if __name__ == "__main__":
    run = _run_whole_workflow if os.environ.pop(WHOLE_VARIABLE, None) else main
    sys.exit(run(sys.argv[1:]))
