"""The tasks that earlier configs had on the same output."""

from collections.abc import Mapping
from typing import Self

from pydantic import BaseModel

from ckpteval.config.project import Project
from ckpteval.core.record_files import read_record


class TaskNames(BaseModel):
    keys: dict[str, list[str]] = {}
    """Every key that each task name has stood for, to tell an outdated result from none."""
    in_tables: list[str] | None = None
    """The tasks of the config that last wrote the tables. None where that is unknown."""

    @classmethod
    def of(cls, project: Project) -> Self:
        names = read_record(project.store.task_names_file(), cls) or cls()
        for name, task in project.tasks.items():
            if task.key not in names.keys.setdefault(name, []):
                names.keys[name].append(task.key)
        return names

    def was_removed(self, project: Project, name: str) -> bool:
        """Whether the config lacks this task, under its own name and under any other."""
        keys = self.keys.get(name, ())
        return name not in project.config.tasks and not any(
            task.key in keys for task in project.tasks.values()
        )

    def note_config(self, project: Project, stored: Mapping[str, list[int]]) -> list[str]:
        """Note the config's tasks. Returns the removed tasks that the tables had results for."""
        before, self.in_tables = self.in_tables, list(project.config.tasks)
        if before is not None and set(before) <= set(self.in_tables):
            return []
        found = set()
        for run, steps in stored.items():
            for result in (each for step in steps for each in project.store.results(run, step)):
                if not any(task.has_key_of(result) for task in project.tasks.values()):
                    later = (name for name, keys in self.keys.items() if result.task_key in keys)
                    found |= {result.task, *later}
        shown = found if before is None else found & set(before)
        return sorted(name for name in shown if self.was_removed(project, name))
