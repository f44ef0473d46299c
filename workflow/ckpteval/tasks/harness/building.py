"""Building the harness's tasks and their requests, as its own command does.

As a program, it reads a task's settings and prints the example that `HarnessTask.prepare` returns.
"""

import contextlib
import json
import os
import random
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import lm_eval
import numpy as np
from lm_eval.tasks import TaskManager

from ckpteval.core.digest import digest
from ckpteval.core.errors import UserError, count, did_you_mean, some_of
from ckpteval.core.files import read_json_object, write_atomically
from ckpteval.tasks.base import Example
from ckpteval.tasks.harness.translation import request_of, shown, unrendered
from ckpteval.tasks.requests import Generate

HarnessSettings = dict[str, Any]

_SHIPPED = Path(lm_eval.__file__).parent / "tasks"
_WHERE_DATA_IS = {"dataset_path", "dataset_kwargs", "metadata", "task_alias", "tag"}


@dataclass(frozen=True)
class Built:
    loaded: dict[str, Any]
    folders: list[str]
    """The harness's own folders that define these tasks."""

    def identity(self) -> dict[str, str]:
        """Digest each task's version, config, documents and requests, and each group's rules."""
        tasks = {name: _identity_of(task) for name, task in self.loaded["tasks"].items()}
        groups = {
            name: digest([group.child_names, _plain(group.aggregate_metric_list)])
            for name, group in self.loaded["groups"].items()
        }
        return tasks | groups


def build(settings: HarnessSettings, folders: list[str] | None = None) -> Built:
    manager, folders = _manager(settings, folders)
    random.seed(0)
    np.random.seed(1234)
    loaded = manager.load(list(settings["tasks"]))
    for name, task in loaded["tasks"].items():
        if getattr(task, "UNSAFE_CODE", False) and not settings["confirm_run_unsafe_code"]:
            raise UserError(
                f"{name} executes the code that the model writes",
                "to allow that, set `confirm_run_unsafe_code: true`",
            )
        if getattr(task, "MULTIMODAL", False):
            raise UserError(f"{name} needs a multimodal model, which an lm_eval task cannot run")
        if (own := task.get_config("num_fewshot")) != 0:  # a task's own 0 is final
            shots = own or 0 if settings["num_fewshot"] is None else settings["num_fewshot"]
            task.set_config(key="num_fewshot", value=shots)
        if settings["gen_kwargs"] and task.get_config("output_type") == "generate_until":
            task.set_config(key="generation_kwargs", value=settings["gen_kwargs"], update=True)
        if settings.get("repeats") and task.get_config("output_type") == "generate_until":
            task.set_config(key="repeats", value=settings["repeats"])
        task.set_fewshot_seed(seed=1234)
    for task in loaded["tasks"].values():
        task.build_all_requests(
            limit=settings["limit"],
            system_instruction=settings["system"],
            apply_chat_template=settings["chat"],
            fewshot_as_multiturn=settings["fewshot_as_multiturn"],
            chat_template=unrendered if settings["chat"] else None,
        )
    return Built(loaded, folders)


def _manager(settings: HarnessSettings, folders: list[str] | None) -> tuple[Any, list[str]]:
    """Index only the folders that the tasks need, since indexing them all takes 15 seconds."""
    own = [os.path.expanduser(settings["include_path"])] if settings["include_path"] else []

    def over(shipped: list[str]) -> Any:
        paths = [*(_SHIPPED / folder for folder in shipped), *own]
        return TaskManager(include_path=paths, include_defaults=False)

    if folders is not None:
        return over(folders), folders
    folders = []
    while True:
        manager = over(folders)
        known = manager.task_index
        unknown = set(_referred_to(known, settings["tasks"])) - known.keys()
        index = _shipped_index() if unknown else {}
        # A tag may have tasks in several folders.
        if more := {f for name in unknown for f in index.get(name, ())} - set(folders):
            folders = sorted({*folders, *more})
        elif missing := sorted(unknown.intersection(settings["tasks"])):
            hint = did_you_mean(missing[0], [*index, *known])
            raise UserError(f'the harness has no task, group or tag "{missing[0]}"', hint)
        else:
            return manager, folders


def _referred_to(index: dict[str, Any], subtasks: Any, depth: int = 0) -> Iterator[str]:
    for subtask in subtasks if isinstance(subtasks, list) else [subtasks]:
        if isinstance(subtask, dict):
            yield from _referred_to(index, subtask.get("task") or subtask.get("group"), depth + 1)
        elif isinstance(subtask, str) and depth < 16:
            yield subtask
            config = index[subtask].cfg or {} if subtask in index else {}
            if "group" in config and isinstance(config.get("task"), list):
                yield from _referred_to(index, config["task"], depth + 1)


def _shipped_index() -> dict[str, list[str]]:
    """Map each of the harness's task names to its folders. The map is cached on disk."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    installation = digest([str(_SHIPPED), _SHIPPED.stat().st_mtime_ns, lm_eval.__version__])
    file = home / f"ckpteval/harness-{installation[:16]}.json"
    if cached := read_json_object(file):
        return cached
    entries, index = TaskManager().task_index, dict[str, list[str]]()
    for name, entry in entries.items():
        paths = (
            [entry.yaml_path]
            if entry.yaml_path
            else [entries[t].yaml_path for t in entry.tags if t in entries]
        )
        index[name] = sorted({path.relative_to(_SHIPPED).parts[0] for path in paths if path})
    with contextlib.suppress(OSError):
        write_atomically(file, json.dumps(index).encode(), durable=False)
    return index


def _identity_of(task: Any) -> str:
    config = {k: v for k, v in task.dump_config().items() if k not in _WHERE_DATA_IS}
    documents = {instance.doc_id: instance.doc for instance in task.instances}
    requests = [instance.args for instance in task.instances]
    parts = task.VERSION, config, requests, list(documents.values())
    return digest(list(map(_plain, parts)))


def _plain(value: Any) -> str:
    """Write a value as text that is the same in every process and installation."""
    text = json.dumps(value, default=lambda other: getattr(other, "__qualname__", str(other)))
    return re.sub(r" at 0x[0-9a-f]+", "", text)


def _describe(settings: HarnessSettings) -> Example:
    built = build(settings)
    tasks = built.loaded["tasks"]
    counts = {name: len({i.doc_id for i in task.instances}) for name, task in tasks.items()}
    sizes = (f"{name} ({count(number, 'example')})" for name, number in counts.items())
    # Translating the requests refuses, before any job starts, what the engine cannot do.
    kinds = {type(request_of(each, {})) for task in tasks.values() for each in task.instances}
    first = next(iter(tasks.values())).instances[0]
    named = _plain([task.config.dataset_kwargs for task in tasks.values()])
    return {
        "identity": built.identity(),
        "_folders": built.folders,
        "_count": sum(counts.values()),
        "_generates": Generate in kinds,
        "_data_files": list(filter(os.path.isfile, re.findall(r'"([^"]+)"', named))),
        "_preview": {"tasks": some_of(sizes, 12), "prompt": shown(first.args[0])},
    }


def main() -> int:
    settings = json.loads(sys.stdin.read())
    try:
        with contextlib.redirect_stdout(sys.stderr):
            example = _describe(settings)
    except Exception as error:  # task files and data sets can fail in any way
        problem = f"the harness cannot build {some_of(settings['tasks'])}: {error!r:.600}"
        print(error if isinstance(error, UserError) else problem)
        return 1
    print(json.dumps(example))
    return 0


if __name__ == "__main__":
    sys.exit(main())
