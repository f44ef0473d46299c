"""The process that `ckpteval save` starts, so that the command itself imports no torch."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ckpteval.core.errors import InputsChanged, UserError
from ckpteval.core.files import changed_files
from ckpteval.core.saving import SaveReport, SaveRequest
from ckpteval.core.settings import Resources
from ckpteval.core.worker_calls import serve
from ckpteval.worker.devices import JobError
from ckpteval.worker.runtime import Runtime


def answer(request: SaveRequest) -> SaveReport:
    planned, folder = request.checkpoint, Path(request.folder)
    locations = [each.location() for each in planned.read_from]
    runtime = Runtime(Resources(), contextlib.nullcontext)

    @contextlib.contextmanager
    def scratch() -> Iterator[Path]:
        with tempfile.TemporaryDirectory(dir=folder.parent) as made:
            yield Path(made)

    try:
        from ckpteval.worker.models import loader_for
        from ckpteval.worker.models.pretrained import write_pretrained

        with runtime.scratch_space(scratch):
            loader = loader_for(
                planned, locations, runtime, lambda c: c.run_args(request.arguments)
            )
            report = SaveReport(**write_pretrained(loader, folder, request.dtype)._asdict())
        for path in filter(Path.is_file, folder.rglob("*")):
            with path.open("rb") as file:
                os.fsync(file.fileno())
    except (UserError, InputsChanged, JobError) as error:
        report = SaveReport(error=str(error))
    except Exception as error:  # a full disk, or anything in users' code and in the libraries
        report = SaveReport(error=f"{type(error).__name__}: {error}")
    if changed := [path for each in locations for path in changed_files(each.stamps)]:
        return SaveReport(error=f"{min(changed)} was changed or deleted while it was read")
    return report


if __name__ == "__main__":
    serve(SaveRequest, answer)
