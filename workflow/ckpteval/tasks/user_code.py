"""Finds, hashes and imports a user's function. Only `load` runs any of the user's code."""

import ast
import importlib
import importlib.machinery
import importlib.util
import os
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from ckpteval.core.digest import digest, digest_files
from ckpteval.core.errors import UserError, did_you_mean
from ckpteval.core.text import read_bytes


@dataclass(frozen=True)
class UserFunction:
    file: Path
    name: str
    module: str | None
    root: Path
    """The folder from which its neighbours are imported."""

    @classmethod
    def find(cls, reference: str) -> "UserFunction":
        where, _, name = reference.rpartition(":")
        if not where or not name.isidentifier():
            raise UserError(f'"{reference}" must look like file.py:evaluate or module:evaluate')
        if where.endswith(".py"):
            file = Path(where).expanduser()
            return cls(file, name, None, file.resolve().parent)
        for root in (Path.cwd(), *map(Path, filter(None, sys.path))):
            if (found := _module_file(root, where)) is not None:
                return cls(found, name, where, root)
        return cls._find_through_import_hooks(where, name)

    @classmethod
    def _find_through_import_hooks(cls, module: str, name: str) -> "UserFunction":
        """Ask Python's import hooks, since editable installs are often not on sys.path."""
        top = module.partition(".")[0]
        spec = importlib.util.find_spec(top) if top.isidentifier() else None
        if spec and spec.origin:
            root = Path(spec.origin).parents[1 if spec.submodule_search_locations else 0]
            if (found := _module_file(root, module)) is not None:
                return cls(found, name, module, root)
        raise UserError(
            f'there is no module "{module}" in the working directory or among installed packages',
            f"for a file, write path/to/{module}.py:{name}",
        )

    def sources(self) -> dict[Path, ast.Module]:
        """Parse the function's file and its neighbours: the local modules that it imports."""
        trees: dict[Path, ast.Module] = {}
        waiting = [self.file]
        while waiting:
            if (file := waiting.pop()) not in trees:
                trees[file] = _parse(file)
                waiting += self._neighbours(file, trees[file])
        return trees

    def _neighbours(self, file: Path, tree: ast.Module) -> Iterator[Path]:
        installed = self.root.name in ("site-packages", "dist-packages")
        package = (self.module or "").partition(".")[0]
        for level, name in _imports(tree):
            if level or not installed or name.partition(".")[0] == package:
                root = file.resolve().parents[level - 1] if level else self.root
                parts = name.split(".")
                parents = (".".join(parts[: end + 1]) for end in range(len(parts)))
                yield from filter(None, (_module_file(root, parent) for parent in parents))

    def check(self) -> None:
        tree = _parse(self.file)
        names = {n.name for n in ast.walk(tree) if isinstance(n, ast.FunctionDef | ast.ClassDef)}
        bound = {n.id for n in ast.walk(tree) if isinstance(n, ast.Name)}
        bound |= {n.asname or n.name for n in ast.walk(tree) if isinstance(n, ast.alias)}
        if not {self.name, "*"} & (names | bound):
            hint = did_you_mean(self.name, names) if names else f"define {self.name} in it"
            raise UserError(f'{self.file} defines no "{self.name}"', hint)

    def digest(self) -> str:
        return digest(sorted(digest_files([file]) for file in self.sources()))

    def imports(self, package: str) -> bool:
        trees = self.sources().values()
        return any(name.split(".")[0] == package for tree in trees for _, name in _imports(tree))

    @contextmanager
    def load(self) -> Iterator[Callable[..., Any]]:
        """Import the function, once per process. Its neighbours are visible only meanwhile.

        Two tasks may each have a `utils.py`, and neither must get the other's.
        """
        own = _MODULES.setdefault(self.root, {})
        before = set(sys.modules)
        sys.modules.update(own)
        sys.path.insert(0, str(self.root))
        # The code may lie in a run's folder, where nothing must be written.
        was_writing, sys.dont_write_bytecode = sys.dont_write_bytecode, True
        try:
            with _own_process_only():
                yield getattr(self._import(), self.name)
        finally:
            sys.dont_write_bytecode = was_writing
            if str(self.root) in sys.path:
                sys.path.remove(str(self.root))
            for name in set(sys.modules) - before:
                if name in own or self._is_neighbour(name):
                    own[name] = sys.modules.pop(name)

    def _is_neighbour(self, name: str) -> bool:
        if self.root.name in ("site-packages", "dist-packages"):
            return False
        top = self.root / name.partition(".")[0]
        module = getattr(sys.modules[name], "__dict__", {})
        places = [module.get("__file__") or "", *(module.get("__path__") or ())]
        return any(f"{place}/".startswith((f"{top}.py", f"{top}/")) for place in places)

    def _import(self) -> ModuleType:
        if self.module is not None:
            return importlib.import_module(self.module)
        file, stem = self.file.resolve(), self.file.resolve().stem
        loaded = sys.modules.get(stem)
        clashes = loaded is not None and getattr(loaded, "__file__", None) != str(file)
        name = f"_ckpteval_{digest(str(file))}" if clashes or not stem.isidentifier() else stem
        if name not in sys.modules:
            module = sys.modules[name] = ModuleType(name)
            module.__file__ = str(file)
            try:
                # Compiled from the source: cached bytecode can miss an edit within one second.
                exec(compile(file.read_bytes(), file, "exec", dont_inherit=True), vars(module))
            except BaseException:
                del sys.modules[name]
                raise
        return sys.modules[name]


_MODULES: dict[Path, dict[str, ModuleType]] = {}


def exit_now(status: int) -> NoReturn:
    """Exit at once. A normal exit would wait for threads that users' code has left running."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):  # users' code may have closed or replaced it
            stream.flush()
    os._exit(status)


@contextmanager
def _own_process_only() -> Iterator[None]:
    """End a process that users' code forks when that code returns, or it would be a worker too."""
    pid, status = os.getpid(), 0
    alarm, on_child = signal.getitimer(signal.ITIMER_REAL), signal.getsignal(signal.SIGCHLD)
    try:
        yield
    except BaseException as error:
        code = error.code if isinstance(error, SystemExit) else 1
        status = code if isinstance(code, int) else int(code is not None)
        if os.getpid() != pid and not isinstance(error, SystemExit):
            traceback.print_exc()
        raise
    finally:
        if os.getpid() != pid:
            exit_now(status)
        # An alarm that the code has set must not go off in a later task.
        signal.setitimer(signal.ITIMER_REAL, *alarm)
        # While SIGCHLD is ignored, every later command would seem to exit with 0.
        if signal.getsignal(signal.SIGCHLD) == signal.SIG_IGN != on_child:
            signal.signal(signal.SIGCHLD, on_child)


def _module_file(root: Path, module: str) -> Path | None:
    base = root.joinpath(*module.split("."))
    return next((p for p in (base / "__init__.py", Path(f"{base}.py")) if os.path.isfile(p)), None)


def _parse(file: Path) -> ast.Module:
    try:
        return ast.parse(read_bytes(file), str(file))
    except (SyntaxError, ValueError) as error:
        line, problem = getattr(error, "lineno", 1), getattr(error, "msg", error)
        raise UserError(f"{file}, line {line}: not valid Python: {problem}") from None


def _imports(tree: ast.Module) -> Iterator[tuple[int, str]]:
    """Yield the dotted names that a file may import, each with its number of leading dots."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((0, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                yield node.level, ".".join(filter(None, (node.module, alias.name)))
