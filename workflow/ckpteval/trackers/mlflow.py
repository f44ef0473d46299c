"""MLflow: one run for each training run, found again by a tag."""

import contextlib
import os
import posixpath
import re
import sqlite3
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from pydantic import AfterValidator, Field, SecretStr, model_validator

from ckpteval.core.digest import digest
from ckpteval.core.errors import UserError, install_command
from ckpteval.core.files import partial_path
from ckpteval.formats.arguments import flattened
from ckpteval.trackers import base, naming
from ckpteval.trackers.base import Point, RunDeleted, Secret, Target, Tracker, TrainingRun

ID_TAG = "ckpteval.id"
AXIS_TAG = "ckpteval.x_axis"

_SQLITE = "sqlite:///"
_DATABASES = ("sqlite", "postgresql", "mysql", "mssql")
_REFUSED = re.compile(r"[^\w/.\- :]")
_LIKE_A_MAPPED_NAME = re.compile(r".*-[0-9a-f]{8}")
_LONGEST_NAME, _LONGEST_VALUE = 250, 6000


def accepted_name(name: str, *, in_folder: bool = False) -> str:
    """Return the name if MLflow accepts it, and otherwise a readable, unique replacement."""
    if in_folder and name.count("/") > 1:  # t/a and t/a/b cannot both be files
        task, _, metric = name.partition("/")
        return accepted_name(f"{task}/{metric.replace('/', '?')}")
    is_plain_path = posixpath.normpath(name) == name and not re.match(r"/|\.\.|\.$", name)
    fits = is_plain_path and len(name) <= _LONGEST_NAME and not _REFUSED.search(name)
    if fits and not _LIKE_A_MAPPED_NAME.fullmatch(name):
        return name
    parts = _REFUSED.sub("_", name).split("/")
    readable = "/".join(re.sub(r"^\.|^$", "_", part) for part in parts)
    return f"{readable[: _LONGEST_NAME - 9]}-{digest(name)[:8]}"


def _has_scheme(uri: SecretStr | None) -> SecretStr | None:
    """Reject a URI that MLflow would mistake for a folder or for an unknown scheme."""
    text = uri.get_secret_value() if uri else ""
    has_scheme = "://" in text or text.startswith("file:")
    if not has_scheme and re.search(r":|\.(db|sqlite3?)$", text):
        raise ValueError("it lacks a scheme; write it like sqlite:///mlflow.db or http://host:5000")
    return uri


def _named(name: str) -> str:
    if not name.strip():
        raise ValueError("the experiment's name is empty; name one, or remove the `mlflow` section")
    return name


class Mlflow(Tracker):
    """Publishing to MLflow."""

    TITLE: ClassVar[str] = "MLflow"
    CHECKS_CHEAPLY: ClassVar[bool] = True

    tracking_uri: Annotated[Secret, AfterValidator(_has_scheme)] = None
    """A server, a database or a folder. Default: MLFLOW_TRACKING_URI, else sqlite:///mlflow.db."""
    experiment_name: Annotated[str, Field(max_length=500), AfterValidator(_named)]
    """It is created if need be."""

    @model_validator(mode="after")
    def _is_installed(self) -> Self:
        for_sql = ("sqlalchemy", "alembic") if self.uri().startswith(_DATABASES) else ()
        base.require_packages(install_command("mlflow"), "mlflow", *for_sql)
        return self

    def uri(self) -> str:
        """Return the tracking URI, including any password. A local path is made absolute."""
        named = self.tracking_uri.get_secret_value() if self.tracking_uri else None
        uri = named or os.environ.get("MLFLOW_TRACKING_URI") or f"{_SQLITE}mlflow.db"
        if uri.startswith(_SQLITE):
            return _SQLITE + os.path.abspath(os.path.expanduser(uri.removeprefix(_SQLITE)))
        is_folder = ":" not in uri and uri != "databricks"
        return os.path.abspath(os.path.expanduser(uri)) if is_folder else uri

    def adapted(self, training: TrainingRun) -> TrainingRun:
        """MLflow's steps are whole numbers, so fractions of an epoch are sent as thousandths."""
        if all(abs(point.position - round(point.position)) < 1e-6 for point in training.points):
            return training
        points = [point._replace(position=point.position * 1000) for point in training.points]
        return replace(training, points=points, axis=f"{training.axis} x 1000")

    def target(self, training: TrainingRun, folder: Path) -> Target:
        uri = self.uri()
        place = uri if uri.startswith(_SQLITE) else naming.without_credentials(uri).rstrip("/")
        address = {
            "place": place,
            "workspace": os.environ.get("MLFLOW_WORKSPACE", ""),
            "experiment": self.experiment_name,
        }
        name = naming.shortened(f"{training.name}-eval", _LONGEST_NAME)
        return Target(address, {"name": name}, f"{self.experiment_name} at {place}")

    def secrets(self) -> list[str]:
        named = (os.environ.get(f"MLFLOW_TRACKING_{name}") for name in ("PASSWORD", "TOKEN"))
        in_uri = [] if self.uri().startswith(_SQLITE) else naming.credentials_in(self.uri())
        return [*filter(None, named), *in_uri]

    def connect(self, folder: Path) -> "_Client":
        return _Client(self)


class _Client:
    def __init__(self, settings: Mlflow) -> None:
        self._uri, self._experiment_name = settings.uri(), settings.experiment_name
        self.in_folder = self._uri.startswith(("/", "file:"))
        for name in ("MLFLOW_ACTIVE_MODEL_ID", "_MLFLOW_ACTIVE_MODEL_ID"):  # set by a trainer
            os.environ.pop(name, None)
        os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
        os.environ["MLFLOW_HTTP_REQUEST_MAX_RETRIES"] = "1"  # the default of 7 takes 4 minutes
        os.environ.setdefault("MLFLOW_ALLOW_FILE_STORE", "true")  # the user may name a folder
        import mlflow

        self.mlflow = mlflow
        if self._uri.startswith(_SQLITE):
            self._prepare_database(Path(self._uri.removeprefix(_SQLITE).partition("?")[0]))

    def _prepare_database(self, path: Path) -> None:
        """Create or check the SQLite file first.

        MLflow retries an unusable file for minutes, and never repairs a half-made schema.
        """
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path if path.exists() else partial_path(path)
        with contextlib.closing(sqlite3.connect(file)) as database:
            database.execute("PRAGMA schema_version")
        self.mlflow.MlflowClient(f"{_SQLITE}{file}")
        if file != path:
            if path.exists():  # another process created it meanwhile
                file.unlink()
            else:
                file.rename(path)

    @cached_property
    def api(self) -> Any:
        return self.mlflow.MlflowClient(self._uri)

    @cached_property
    def _experiment_id(self) -> str:
        experiment = self.api.get_experiment_by_name(self._experiment_name)
        if experiment is None:
            return str(self.api.create_experiment(self._experiment_name))
        if experiment.lifecycle_stage != "active":
            raise UserError(
                "the experiment was deleted, and MLflow keeps its name from being used again",
                f"run `mlflow experiments restore -x {experiment.experiment_id}`, "
                "or change mlflow.experiment_name",
            )
        return str(experiment.experiment_id)

    def open(self, training: TrainingRun, target: Target, run_id: str, *, known: bool) -> "_Run":
        experiment, tags = self._experiment_id, {ID_TAG: run_id, "ckpteval.run": training.name}
        found = self.api.search_runs([experiment], f"tags.`{ID_TAG}` = '{run_id}'", max_results=1)
        if found:
            return _Run(self, found[0], training)
        if known:
            raise RunDeleted
        if training.axis != "step":
            tags[AXIS_TAG] = training.axis
        created = self.api.create_run(experiment, tags=tags, run_name=target.labels["name"])
        return _Run(self, created, training)


class _Run:
    def __init__(self, client: _Client, run: Any, training: TrainingRun) -> None:
        self._api, self._entities = client.api, client.mlflow.entities
        self._in_folder = client.in_folder
        self._run, self._id, self._training = run, run.info.run_id, training

    def log(self, points: Sequence[Point]) -> None:
        """A database drops a point that it has with the same time, so a repeat does no harm."""
        metrics = [
            self._entities.Metric(
                accepted_name(name, in_folder=self._in_folder),
                value,
                point.time,
                round(point.position),
            )
            for point in points
            for name, value in point.values.items()
        ]
        self._api.log_batch(self._id, metrics=metrics, synchronous=True)

    def close(self) -> None:
        known, best = self._run.data, self._training.best
        arguments = {accepted_name(k): v for k, v in flattened(self._training.arguments).items()}
        params = [
            self._entities.Param(name, str(value)[:_LONGEST_VALUE])
            for name, value in arguments.items()
            if name not in known.params  # MLflow refuses to change one
        ]
        tags = [
            self._entities.RunTag(name, str(value))
            for name, value in (best.labelled() if best else {}).items()
            if known.tags.get(name) != str(value)
        ]
        self._api.log_batch(self._id, params=params, tags=tags, synchronous=True)
        if self._run.info.status != "FINISHED":
            self._api.set_terminated(self._id)
