"""`ckpteval init`: a working project in the current folder, for the runs that are there."""

import json
import os
import re
from pathlib import Path
from string import Template

from ckpteval.checkpoints.catalog import Catalog, Run
from ckpteval.checkpoints.run_hints import resumed_runs
from ckpteval.checkpoints.scan import Scanner
from ckpteval.config.file import ConfigSource
from ckpteval.config.project import Project
from ckpteval.control.launch import WORKFLOW_ROOT
from ckpteval.core.console import console, new_table
from ckpteval.core.errors import UserError, count
from ckpteval.core.files import read_json_object
from ckpteval.core.names import DEFAULT_CONFIG
from ckpteval.core.s3 import is_remote
from ckpteval.core.text import what_is_near

_TEMPLATES = Path(__file__).with_name("starter_files")
_MOST_RUNS = 20
_CAUSAL = ("mistral", "megatron", "olmo_core", "litgpt")


def init(named: str | Path | None) -> None:
    out, runs_dir = console(), named if named is None or is_remote(str(named)) else Path(named)
    if isinstance(runs_dir, Path) and not runs_dir.exists():
        remedy = "if training has yet to start, make the folder first"
        raise UserError(f"{runs_dir} does not exist", what_is_near(runs_dir), remedy)
    path = str(runs_dir or ("runs" if os.path.isdir("runs") else "."))
    found = _look(path)
    runs = [run for run in found.runs.values() if run.sources and run.checkpoints]
    if runs:
        _describe(runs, found)
    else:
        path = "runs" if runs_dir is None else path
        out.print(f"No checkpoints yet. They will be looked for in {path}.", style="yellow")
    suits = _tasks_for(runs)
    files = {
        str(DEFAULT_CONFIG): _config(path, suits),
        "configs/evaluate.py": (_TEMPLATES / "evaluate.py").read_text(),
        "Snakefile": (_TEMPLATES / "Snakefile").read_text(),
        **({"data/sample.txt": (_TEMPLATES / "sample.txt").read_text()} if "text" in suits else {}),
    }
    for profile in sorted((WORKFLOW_ROOT / "profiles").glob("*/config.yaml")):
        files[f"profiles/{profile.parent.name}/config.yaml"] = profile.read_text()
    for name, text in files.items():
        out.print(f"{'Wrote' if _write_new(Path(name), text) else 'Kept your own'} {name}")
    if not os.path.lexists("slurm"):
        os.symlink("profiles/slurm", "slurm")  # where `--profile slurm` looks
        out.print("Linked slurm to profiles/slurm")
    profile_name = "slurm" if os.path.exists("slurm/config.yaml") else "profiles/slurm"
    out.print(f"\nPut your tasks in {DEFAULT_CONFIG}. It also runs as it is, here or on Slurm:")
    out.print(f"  ckpteval run\n  ckpteval run --profile {profile_name}")


def _look(path: str) -> Catalog:
    settings = {"checkpoints": path, "tasks": {"trainer": {"type": "logged"}}}
    project = Project.load(ConfigSource([], settings))
    return Scanner(project.store).scan(project)


def _describe(runs: list[Run], found: Catalog) -> None:
    out, table = console(), new_table("run", "checkpoints", "steps", "layout", "model")
    for run in runs[:_MOST_RUNS]:
        steps, checkpoints = list(run.checkpoints), run.checkpoints.values()
        records = (each.record for each in checkpoints if each.model)
        layouts = ", ".join({r.contents.generic_layout or r.layout: None for r in records})
        kinds = ", ".join(sorted({each.model.type for each in checkpoints if each.model}))
        span = f"{steps[0]} to {steps[-1]}" if len(steps) > 1 else str(steps[0])
        model = kinds if kinds and run.has_known_model else "unknown"
        table.add_row(run.name, str(len(steps)), span, layouts, model)
    out.print(table)
    total = count(sum(len(run.checkpoints) for run in runs), "checkpoint")
    skipped = f", and skipped {count(len(found.skipped), 'other path')}" if found.skipped else ""
    out.print(f"\nFound {total} in {count(len(runs), 'run')}{skipped}.")
    if not all(run.has_known_model for run in runs):
        out.print("For a model that is unknown, set model.base or model.factory.")
    for note in resumed_runs(found):
        out.print(f"{note}.")
    models = [each.model for run in runs for each in run.checkpoints.values() if each.model]
    if any(each.type == "torchtitan" and "config" not in each.parts for each in models):
        out.print("torchtitan records no architecture: model.base must have its config.json.")
    if any(each.type in _CAUSAL and "tokenizer" not in each.parts for each in models):
        out.print("Some checkpoints have no tokenizer. For tasks on text, set model.tokenizer.")
    out.print()


def _tasks_for(runs: list[Run]) -> set[str]:
    models = [each.model for run in runs for each in run.checkpoints.values() if each.model]
    if models and all(model.type == "grok" for model in models):
        return {"arithmetic"}
    for model in models:
        config = model.parts.get("config")
        if "tokenizer" not in model.parts or isinstance(model.base, str):
            return set()
        if model.type not in _CAUSAL and not (
            config and _is_causal(f"{config.folder}/config.json")
        ):
            return set()
    return {"text"} if models else set()


def _is_causal(config: str) -> bool:
    architectures = str(read_json_object(config).get("architectures"))
    return bool(re.search("ForCausalLM|LMHeadModel", architectures))


def _config(path: str, suits: set[str]) -> str:
    """A line that starts with a task's placeholder is a comment unless that task suits the runs."""
    prefixes = {name: "" if name in suits else "# " for name in ("text", "arithmetic")}
    primary = {"text": "primary: text/loss", "arithmetic": "primary: arithmetic/acc"}
    return Template((_TEMPLATES / "config.yaml").read_text()).substitute(
        prefixes,
        path=json.dumps(path, ensure_ascii=False),
        primary=primary.get(min(suits, default=""), "# primary: quiz/acc"),
    )


def _write_new(path: Path, text: str) -> bool:
    if os.path.lexists(path):
        return False
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("x", encoding="utf-8") as file:
        file.write(text)
    return True
