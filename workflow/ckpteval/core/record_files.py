"""Reading a record from its file, which may be damaged or from a later release."""

from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from ckpteval.core import files
from ckpteval.core.errors import UserError
from ckpteval.core.records import FORMAT

Model = TypeVar("Model", bound=BaseModel)


class Versioned(BaseModel):
    format: int = FORMAT


def read_record(path: str | Path, kind: type[Model]) -> Model | None:
    """Read a record. A damaged file counts as absent, so that it is written again."""
    content = files.read_if_present(path)
    if content is None:
        return None
    record = _parse(content, kind)
    version = getattr(record or _parse(content, Versioned), "format", FORMAT)
    if version > FORMAT:
        raise UserError(
            f"{path} has format {version}, and this ckpteval reads up to format {FORMAT}",
            "upgrade ckpteval, or choose another `output`",
        )
    return record


def _parse(content: bytes, kind: type[Model]) -> Model | None:
    try:
        return kind.model_validate_json(content)
    except ValidationError:
        return None
