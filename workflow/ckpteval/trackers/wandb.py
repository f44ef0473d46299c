"""Weights & Biases: each training run gets an evaluation run, which every sending resumes."""

import configparser
import contextlib
import json
import os
import re
import shlex
import shutil
import uuid
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from pydantic import AfterValidator, model_validator

from ckpteval.core.errors import UserError
from ckpteval.core.files import read_if_present
from ckpteval.core.settings import Strings
from ckpteval.trackers import base, naming
from ckpteval.trackers.base import Point, RunDeleted, Secret, Target, Tracker, TrainingRun

AXIS = "checkpoint_step"

_LONGEST_NAME, _LONGEST_TAG = 128, 64
_NO_SUCH_RUN = re.compile("previously created and deleted|has not been initialized")

# Other WANDB_ variables may come from a trainer or a sweep, and would override our settings.
_HONOURED = re.compile(
    r"WANDB_(API_KEY|IDENTITY_TOKEN_FILE|CREDENTIALS_FILE|CONFIG_DIR|INSECURE_DISABLE_SSL"
    r"|HTTPS?_PROXY|X?_(EXTRA_HTTP_HEADERS|PROXIES|STATS_COREWEAVE_METADATA_BASE_URL))"
)
_QUIET = {
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_X_DISABLE_STATS": "true",
    "WANDB_X_DISABLE_META": "true",
    "WANDB_X_DISABLE_MACHINE_INFO": "true",
    "WANDB_X_SAVE_REQUIREMENTS": "false",
    "WANDB_DISABLE_GIT": "true",
    "WANDB_DISABLE_CODE": "true",
    "WANDB_SAGEMAKER_DISABLE": "true",
    "WANDB_DOCKER": "",  # or it asks Kubernetes for the image's name
    "WANDB_CONSOLE": "off",
    "WANDB_SILENT": "true",
    "WANDB_IGNORE_GLOBS": "*",  # files go to a second server, which a firewall may block
}


def _project_name(name: str) -> str:
    if not name.strip():
        raise ValueError("the project's name is empty; name one, or remove the `wandb` section")
    if naming.is_constant(name) and (re.search(r"[/\\#?%:]", name) or len(name) > _LONGEST_NAME):
        raise ValueError(
            f'W&B refuses the project name "{name}"; '
            f"use at most {_LONGEST_NAME} characters, and none of / \\ # ? % :"
        )
    return name


def _tags(tags: list[str]) -> list[str]:
    for tag in tags:
        if not 0 < len(tag) <= _LONGEST_TAG:
            raise ValueError(f'W&B refuses the tag "{tag}"; use 1 to {_LONGEST_TAG} characters')
    return tags


class Wandb(Tracker):
    """Publishing to Weights & Biases. The names are templates over the run's arguments."""

    TITLE: ClassVar[str] = "W&B"

    project: Annotated[naming.Template, AfterValidator(_project_name)]
    """The W&B project."""
    entity: naming.Template | None = None
    """The team or user. Default: the key's own."""
    group: naming.Template = "{{ run }}"
    """The W&B group. Give the trainer's run the same group to see the two together."""
    run_name: naming.Template = "{{ run }}-eval"
    """The run's name in W&B."""
    tags: Annotated[Strings, AfterValidator(_tags)] = []  # noqa: RUF012
    """Tags for each W&B run."""
    offline: bool = False
    """Write files under `output`, to be uploaded later with `wandb sync`."""
    key: Secret = None
    """The API key. Prefer WANDB_API_KEY or `wandb login`."""

    @model_validator(mode="after")
    def _is_installed(self) -> Self:
        base.require_packages("pip install wandb", "wandb")
        return self

    def switched_off(self) -> str | None:
        if _preferences()["mode"] == "disabled":
            return "its mode is `disabled`: see WANDB_MODE and `wandb enabled`"
        return None

    def target(self, training: TrainingRun, folder: Path) -> Target:
        preferred = _preferences()
        try:
            project = _project_name(naming.fill(self.project, training, "wandb.project"))
        except ValueError as error:
            raise UserError(f'wandb.project, for the run "{training.name}": {error}') from None
        entity = naming.fill(self.entity or "", training, "wandb.entity") or preferred["entity"]
        labels = {
            "name": naming.shortened(
                naming.fill(self.run_name, training, "wandb.run_name"), _LONGEST_NAME
            ),
            "group": naming.shortened(
                naming.fill(self.group, training, "wandb.group"), _LONGEST_NAME
            ),
            "tags": self.tags,
        }
        address = {"project": project, "entity": entity}
        shown = f"{entity}/{project}" if entity else project
        if self.is_offline():
            advice = (
                f"To upload W&B's offline files: wandb sync {shlex.quote(str(folder / 'offline'))}"
            )
            return Target(address | {"server": "offline"}, labels, f"{shown} (offline)", advice)
        server = naming.without_credentials(preferred["base_url"]).rstrip("/")
        return Target(
            address | {"server": server}, labels, f"{shown} at {server}" if server else shown
        )

    def is_offline(self) -> bool:
        return self.offline or _preferences()["mode"] in ("offline", "dryrun")

    def secrets(self) -> list[str]:
        keys = (self.key.get_secret_value() if self.key else "", os.environ.get("WANDB_API_KEY"))
        return [*filter(None, keys), *naming.credentials_in(_preferences()["base_url"])]

    def connect(self, folder: Path) -> "_Client":
        return _Client(self, folder)


def _preferences() -> dict[str, str]:
    """Read what the user chose with `wandb login --host`, `wandb offline` or the environment."""
    home = Path(os.environ.get("WANDB_CONFIG_DIR") or "~/.config/wandb").expanduser()
    local = Path(".wandb" if os.path.exists(".wandb") else "wandb")
    parser = configparser.ConfigParser(interpolation=None)
    with contextlib.suppress(configparser.Error, UnicodeError):
        parser.read([home / "settings", local / "settings"])
    saved = {key: parser.get("default", key, fallback="") for key in ("mode", "base_url", "entity")}
    named = {key: os.environ.get(f"WANDB_{key.upper()}") for key in ("mode", "base_url")}
    return saved | {key: value for key, value in named.items() if value}


class _Client:
    def __init__(self, settings: Wandb, folder: Path) -> None:
        self.offline, self.timeout = settings.is_offline(), settings.timeout
        self.scratch, self.offline_dir = folder / "scratch", folder / "offline"
        self._set_environment(settings)
        shutil.rmtree(self.scratch, ignore_errors=True)
        os.chdir(folder)  # so that W&B does not read the trainer's config-defaults.yaml
        import wandb

        self.wandb = wandb

    def _set_environment(self, settings: Wandb) -> None:
        server = _preferences()["base_url"]
        for name in list(os.environ):
            if name.startswith("WANDB_") and not _HONOURED.fullmatch(name):
                del os.environ[name]
            elif name.startswith("WANDB_") and name.endswith(("_FILE", "_DIR")):
                os.environ[name] = os.path.abspath(os.path.expanduser(os.environ[name]))
        os.environ.update(_QUIET)
        os.environ["WANDB_MODE"] = "offline" if self.offline else "online"
        os.environ["WANDB_CACHE_DIR"] = os.environ["WANDB_DATA_DIR"] = str(self.scratch)
        if server:
            os.environ["WANDB_BASE_URL"] = server
        if self.offline:
            os.environ.pop("WANDB_API_KEY", None)
        elif settings.key:  # `wandb.login` would write it to ~/.netrc
            os.environ.pop("WANDB_IDENTITY_TOKEN_FILE", None)
            os.environ["WANDB_API_KEY"] = settings.key.get_secret_value()

    def open(self, training: TrainingRun, target: Target, run_id: str, *, known: bool) -> "_Run":
        try:
            run = self.wandb.init(
                id=run_id,
                resume="must" if known and not self.offline else "allow",
                reinit="create_new",
                project=target.address["project"],
                entity=target.address["entity"] or None,
                **{name: value or None for name, value in target.labels.items()},
                job_type="eval",
                config=_config(training.arguments),
                dir=str(self.scratch),
                # W&B retries until this timeout, and only then says what went wrong.
                settings=self.wandb.Settings(init_timeout=self.timeout / 2),
            )
        except self.wandb.errors.Error as error:
            if _NO_SUCH_RUN.search(str(error)):
                raise RunDeleted(f"the run {run_id} was deleted") from None
            raise
        return _Run(self, run, training)


class _Run:
    def __init__(self, client: _Client, run: Any, training: TrainingRun) -> None:
        self._client, self._run, self._training = client, run, training
        self._newest = {k: v for point in training.points for k, v in point.values.items()}
        # W&B drops a `step=` that is lower than an earlier one, so ours is a value like the others.
        # Each init replaces the definitions, also of metrics that it does not log.
        axis = AXIS if training.axis == "step" else training.axis
        run.define_metric(axis, hidden=True)
        for name in ("*", *(name for name in self._newest if "*" not in name)):
            run.define_metric(name, step_metric=axis)

    def _place_of(self, point: Point) -> dict[str, Any]:
        place: dict[str, Any] = {AXIS: point.step}
        if point.epoch is not None:
            place["epoch"] = point.epoch
        axis = self._training.axis
        return place if axis == "step" else place | {axis: point.position}

    def log(self, points: Sequence[Point]) -> None:
        for place, group in groupby(points, key=self._place_of):
            values = {name: value for point in group for name, value in point.values.items()}
            self._run.log(place | values)

    def close(self) -> None:
        client, settings = self._client, self._run.settings
        self._run.summary.update(self._summary())
        self._run.finish()
        client.wandb.teardown()  # only now are its files complete
        if refusal := _refusal_in(settings.log_internal):
            raise ConnectionError(refusal)
        if client.offline:  # renamed into place, so that `wandb sync` meets no half of a run
            written = Path(settings.sync_dir)
            client.offline_dir.mkdir(exist_ok=True)
            written.rename(client.offline_dir / f"{written.name}-{uuid.uuid4().hex[:6]}")
        shutil.rmtree(client.scratch, ignore_errors=True)

    def _summary(self) -> dict[str, Any]:
        """Use the highest step's values. By default, W&B shows those that arrived last."""
        last, best = self._training.points[-1], self._training.best
        return self._newest | self._place_of(last) | (best.labelled() if best else {})


def _config(arguments: dict[str, Any]) -> dict[str, Any]:
    """Defuse artifact links, which W&B would fetch, and drop `_wandb`, its own reserved key."""
    text = json.dumps({name: value for name, value in arguments.items() if name != "_wandb"})
    return dict(json.loads(text.replace('"wandb-artifact://', '"wandb-artifact:')))


def _refusal_in(log: str) -> str | None:
    """Find in W&B's log whether the server refused the rows, which `finish` does not report."""
    text = (read_if_present(log) or b"").decode(errors="replace")
    found = re.search(r'filestream: fatal error: (?:filestream: )?((?:[^"\\]|\\.)*)', text)
    return found[1] if found else None
