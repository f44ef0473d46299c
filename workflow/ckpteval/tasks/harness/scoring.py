"""Answering the harness's requests with an engine, and turning its results into metrics."""

import contextlib
import json
import math
import numbers
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import datasets
from lm_eval import evaluator
from lm_eval.api.model import LM
from lm_eval.models.utils import normalize_gen_kwargs

from ckpteval.core.digest import digest
from ckpteval.core.errors import InputsChanged, UserError
from ckpteval.core.records import Metric
from ckpteval.tasks import estimates
from ckpteval.tasks.base import Example, Scores, Subject
from ckpteval.tasks.harness.building import Built, build
from ckpteval.tasks.harness.task import HarnessTask
from ckpteval.tasks.requests import Continuation, Decoding, Document, Engine

_NO_EFFECT = {"num_beams": 1, "repetition_penalty": 1, "num_return_sequences": 1, "min_p": 0}
_PROMPT_KEPT = 400  # characters at its end: the few-shot examples before them repeat
_built: dict[str, Built] = {}


def evaluate(settings: HarnessTask, planned: Example, subject: Subject) -> Scores:
    loaded = _built_once(settings, planned).loaded
    for task in loaded["tasks"].values():
        for instance in task.instances:
            instance.resps, instance.filtered_resps = [], {}
    generates = any(task.OUTPUT_TYPE == "generate_until" for task in loaded["tasks"].values())
    model = _EngineModel(subject.engine(chat=False, generates=generates), settings.max_length)
    output = evaluator.evaluate(
        model,
        loaded,
        limit=settings.limit,
        bootstrap_iters=0,
        confirm_run_unsafe_code=settings.confirm_run_unsafe_code,
    )
    metrics, directions = {}, dict[str, bool]()
    for name, values in output["results"].items():
        group = loaded["groups"].get(name)
        members = [task.task_name for task in group.get_all_tasks()] if group else [name]
        for key, value in values.items():
            metric, comma, chosen = key.partition(",")
            if comma and isinstance(value, numbers.Real) and not metric.endswith("_stderr"):
                rows = (row for member in members for row in output["samples"][member])
                parts = [row[metric] for row in rows if row["filter"] == chosen and metric in row]
                full = f"{name}/{metric}" + ("" if chosen == "none" else f".{chosen}")
                metrics[full] = _estimate(full, float(value), parts)
                direction = output["higher_is_better"].get(name, {}).get(metric)
                directions |= {full: direction} if isinstance(direction, bool) else {}
    return Scores(metrics, list(_samples(output)), len(model.truncated), directions)


def _built_once(settings: HarnessTask, planned: Example) -> Built:
    key = digest([settings.model_dump(mode="json"), planned])
    if key not in _built:
        # The controller has fetched the data, and this node may have no network.
        before, datasets.config.HF_HUB_OFFLINE = datasets.config.HF_HUB_OFFLINE, True
        try:
            built = build(settings, planned["_folders"])
        finally:
            datasets.config.HF_HUB_OFFLINE = before
        if built.identity() != planned["identity"]:
            if build(settings, planned["_folders"]).identity() != built.identity():
                raise UserError("the harness builds other requests each time, from a random source")
            raise InputsChanged(
                "the harness's tasks or their data changed after the job was planned"
            )
        for task in built.loaded["tasks"].values():
            task.build_all_requests = lambda **_: None
        _built[key] = built
    return _built[key]


class _EngineModel(LM):  # type: ignore[misc]
    def __init__(self, engine: Engine, max_length: int | None) -> None:
        super().__init__()
        self._engine, self._max_length = engine, max_length
        self.truncated: set[tuple[str, int]] = set()

    def loglikelihood(self, requests: list[Any]) -> list[tuple[float, bool]]:
        asked = [Continuation(r.args[0], r.args[1], as_harness=True) for r in requests]
        answers = self._engine.score(asked, self._max_length)
        self._note_truncated(requests, answers)
        return [(each.logprob, each.greedy_tokens == each.tokens) for each in answers]

    def loglikelihood_rolling(self, requests: list[Any]) -> list[float]:
        asked = [Document(r.args[0], as_harness=True) for r in requests]
        return [each.logprob for each in self._engine.score(asked, self._max_length)]

    def generate_until(self, requests: list[Any]) -> list[str]:
        alike, texts = defaultdict(list), dict[int, str]()
        for index, request in enumerate(requests):
            alike[_decoding(request.args[1])].append(index)
        for decoding, indices in alike.items():
            prompts = [requests[index].args[0] for index in indices]
            answers = self._engine.generate(prompts, decoding, self._max_length)
            self._note_truncated([requests[index] for index in indices], answers)
            texts |= {index: each.text for index, each in zip(indices, answers, strict=True)}
        return [texts[index] for index in range(len(requests))]

    def _note_truncated(self, requests: list[Any], answers: list[Any]) -> None:
        pairs = zip(requests, answers, strict=True)
        self.truncated |= {(r.task_name, r.doc_id) for r, answer in pairs if answer.truncated}


def _decoding(given: dict[str, Any]) -> Decoding:
    options = dict(normalize_gen_kwargs(given))
    sampled, temperature = options.pop("do_sample"), options.pop("temperature", 1.0)
    top_p, top_k = options.pop("top_p", 1.0), options.pop("top_k", 50)  # transformers' default
    stop = tuple(filter(None, options.pop("until")))
    decoding = Decoding(options.pop("max_gen_toks"), stop, as_harness=True)
    for name, value in options.items():
        if value is not None and _NO_EFFECT.get(name) != value:
            raise UserError(f"the task asks for {name}={value!r}, which ckpteval's decoding lacks")
    sampling = {"temperature": temperature, "top_p": top_p, "top_k": top_k or None}
    return decoding._replace(**sampling) if sampled else decoding


def _estimate(name: str, value: float, parts: list[Any]) -> Metric:
    """The harness's value; with an error, where a known formula gives it from the examples."""
    if math.isnan(value):
        raise UserError(f"the harness gives NaN for {name}")
    with contextlib.suppress(TypeError, ValueError, ZeroDivisionError):  # texts, or other shapes
        for candidate in _candidates(parts):
            if math.isclose(candidate.value, value, rel_tol=1e-9):
                return candidate
    return Metric(value=value, n=len(parts) or None)


def _candidates(parts: list[Any]) -> Iterator[Metric]:
    if all(isinstance(part, tuple | list) for part in parts):
        nats, sizes = [-float(part) for part, _ in parts], [float(size) for _, size in parts]
        yield estimates.exponential(estimates.ratio(nats, sizes))
        yield estimates.ratio([each / math.log(2) for each in nats], sizes)
    else:
        values = list(map(float, parts))
        yield estimates.of_scores(values)
        yield estimates.exponential(estimates.mean([-each for each in values]))


def _samples(output: dict[str, Any]) -> Iterator[dict[str, Any]]:
    for task, rows in output["samples"].items():
        for row in rows:
            kept = {key: row[key] for key in ("doc_id", "filter", "target", *row["metrics"])}
            answers = {
                "prompt": str(row["arguments"][0][0])[-_PROMPT_KEPT:],
                "responses": row["filtered_resps"],
            }
            if isinstance(written := row["resps"][0][0], str):
                answers["output"] = written
            plain = json.dumps({"task": task} | kept | answers, default=_as_json)
            yield json.loads(plain)


def _as_json(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
