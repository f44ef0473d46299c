"""A valid config with its tasks prepared: all that can be checked before any job starts."""

from dataclasses import dataclass, field
from pathlib import Path

from ckpteval.config.file import ConfigSource
from ckpteval.config.preparation import Preparer, encoded
from ckpteval.config.schema import Config
from ckpteval.core.errors import UserError, out_of_memory
from ckpteval.core.files import Stamp, changed_files, stamp, write_if_changed
from ckpteval.core.notes import Notes
from ckpteval.core.records import PlannedTask
from ckpteval.core.store import Store
from ckpteval.tasks.base import Example
from ckpteval.tasks.composite import Composite


@dataclass(frozen=True)
class Project:
    source: ConfigSource
    config: Config
    store: Store
    tasks: dict[str, PlannedTask]
    examples: dict[str, list[Example]]
    stamps: dict[str, Stamp | None]
    notes: dict[str, Notes] = field(default_factory=dict)
    preparer: Preparer | None = None
    _frozen: dict[Path, Stamp | None] = field(default_factory=dict, init=False)
    """The files of examples, as `freeze_examples` left them."""

    @classmethod
    def load(cls, source: ConfigSource, in_use: Store | None = None) -> "Project":
        """`in_use` is the store of a watcher, which a new config must leave as it is."""
        stamps = {str(file): stamp(file) for file in source.all_files()}
        config = source.load()
        store = in_use or store_of(config)
        if store_of(config).output != store.output:
            raise UserError(f"{source.locate(['output'])}: start the watcher again to change this")
        tasks, examples, notes, problems = {}, {}, {}, []
        preparer = Preparer(store)
        for name, task in config.tasks.items():
            try:
                stamps |= {str(file): stamp(file) for file in task.files()}
                prepared = preparer.prepare(task)
                examples[name], notes[name] = prepared.examples, prepared.notes
                stamps |= {file: stamp(file) for file in task.files_named_in(examples[name])}
                if isinstance(task, Composite):  # it takes no job
                    continue
                tasks[name] = PlannedTask(
                    name=name,
                    settings=task.model_dump(mode="json", exclude_defaults=True),
                    generates=task.generates(examples[name]),
                    **prepared.keys.model_dump(),
                )
            except (UserError, MemoryError) as error:
                reason = error if isinstance(error, UserError) else out_of_memory()
                problems.append((name, str(reason)))
        if problems:
            raise UserError("\n".join(f"{source.locate(('tasks', n))}: {p}" for n, p in problems))
        return cls(source, config, store, tasks, examples, stamps, notes, preparer)

    def changed_files(self) -> list[str]:
        changed = list(changed_files(self.stamps))
        try:
            named = (str(file) for task in self.config.tasks.values() for file in task.files())
            return changed or [file for file in named if file not in self.stamps]
        except UserError:
            return changed

    def freeze_examples(self) -> None:
        """Store the rendered examples, so that an edit to the data cannot reach a queued job."""
        for name, task in self.tasks.items():
            file = self.store.examples_file(task.key)
            if file not in self._frozen or stamp(file) != self._frozen[file]:
                write_if_changed(file, encoded(self.examples[name]))
                self._frozen[file] = stamp(file)
        if self.preparer:
            self.preparer.save()


def store_of(config: Config) -> Store:
    output = Path(config.output).expanduser()
    if output.exists() and not output.is_dir():
        raise UserError(f"output: {output} is a file", "name a folder; it need not exist yet")
    return Store(output)
