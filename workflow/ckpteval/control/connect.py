"""The Snakefile's way in. Cluster jobs parse it too, and must not import the whole controller."""

import os
from typing import Any

from ckpteval.control import snakemake_api
from ckpteval.control.launch import JOBS_VARIABLE, OUTPUT_VARIABLE
from ckpteval.control.rules import SITE_KEYS, PlannedRules, Rules
from ckpteval.core.store import Store


def connect(workflow: Any, config: dict[str, Any]) -> Rules:
    """The functions that the rules call, which depend on who started this Snakemake."""
    if not workflow.is_main_process:
        return Rules(workflow, Store(os.environ[OUTPUT_VARIABLE]), SITE_KEYS)
    from ckpteval.trackers.settings import TrackerSettings

    snakemake_api.keep_log_printable()
    snakemake_api.withhold_config(workflow, secret_keys=TrackerSettings.model_fields)
    if planned := os.environ.pop(JOBS_VARIABLE, None):
        return PlannedRules(workflow, Store(os.environ[OUTPUT_VARIABLE]), planned.split())
    from ckpteval.control.pipeline import Pipeline

    snakemake_api.hide_chatter(workflow)
    return Pipeline(workflow, config)
