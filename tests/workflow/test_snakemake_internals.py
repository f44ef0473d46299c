"""control/snakemake_api.py relies on things that Snakemake does not promise to keep."""

import ast
import inspect
import re
from importlib import import_module

import pytest

from support.project import ROOT

SOURCE = ROOT / "workflow/ckpteval"
PLUGIN = "snakemake_executor_plugin_slurm"

# The object, and the patterns that its source must still match.
RELIED_ON = {
    "snakemake.workflow:Workflow.execute": [
        r"self\._onstart\(",
        r"self\._onsuccess\(",
        r"self\._onerror\(",
    ],
    "snakemake.scheduling.job_scheduler:JobScheduler._handle_error": [
        r"job\.restart_times > job\.attempt - 1",
        r"job\.attempt \+= 1",
    ],
    "snakemake.scheduling.job_scheduler:JobScheduler._error_jobs": [r"self\._handle_error\(job\)"],
    "snakemake.jobs:Job": [r"@attempt\.setter"],
    # The scheduler frees what it took, although the attempt has changed in between.
    "snakemake.jobs:AbstractJob._get_scheduler_resources": [r"self\._scheduler_resources is None"],
    f"{PLUGIN}:Executor.report_job_error": [r"self\.print_job_error\("],
    "snakemake.dag:DAG": [r"self\.forcefiles = set\(\)", r"self\.forcefiles\.isdisjoint\("],
    "snakemake.settings.types:ExecutionSettings": [r"use_threads"],
    "snakemake.settings.types:SchedulingSettings": [r"max_jobs_per_timespan"],
    "snakemake.settings.types:ConfigSettings": [r"configfiles", r"config_args"],
    "snakemake.cli:args_to_api": [
        rf"args\.{name}\b"
        for name in (
            "targets",
            "forcerun",
            "until",
            "prioritize",
            "target_files_omit_workdir_adjustment",
        )
    ],
    f"{PLUGIN}:Executor": [
        r"self\._job_submission_executor\.submit",
        r"self\._submitted_job_clusters",
    ],
    PLUGIN: [r"[ =]set_gres_string\(", r"[ =]get_default_partition\("],
}


@pytest.mark.parametrize("name", RELIED_ON)
def test_this_version_still_has_what_is_relied_on(name):
    module, _, path = name.partition(":")
    import_module("snakemake.api")  # the others cannot be imported before it
    found = import_module(module)
    for attribute in filter(None, path.split(".")):
        found = getattr(found, attribute)
    missing = [each for each in RELIED_ON[name] if not re.search(each, inspect.getsource(found))]
    assert not missing, f"{name} has changed: adapt control/snakemake_api.py, which needs {missing}"


def test_no_other_module_touches_the_internals():
    def private_names(file):
        attributes = (
            n for n in ast.walk(ast.parse(file.read_text())) if isinstance(n, ast.Attribute)
        )
        return {
            node.attr
            for node in attributes
            if re.fullmatch(r"_[a-z].*|forcefiles", node.attr)
            if re.search(r"(workflow|dag|executor|plugin)$", ast.unparse(node.value))
            or node.attr in ("_job_submission_executor", "_submitted_job_clusters")
        }

    users = [file.name for file in SOURCE.rglob("*.py") if private_names(file)]
    assert users == ["snakemake_api.py"]
