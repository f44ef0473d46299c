"""Translates the harness's requests into ours, and has the harness score our answers."""

import contextlib
import json
import math
import numbers
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import datasets
from lm_eval import evaluator
from lm_eval.api.model import LM

from ckpteval.core.digest import digest
from ckpteval.core.errors import InputsChanged, UserError
from ckpteval.core.records import Metric
from ckpteval.tasks import estimates
from ckpteval.tasks.base import Example, Sample, Scores, column
from ckpteval.tasks.harness.building import Built, HarnessSettings, build
from ckpteval.tasks.harness.translation import request_of, shown

_PROMPT_KEPT = 400  # characters at its end: the few-shot examples before them repeat
_built: dict[str, Built] = {}


def examples_of(settings: HarnessSettings, planned: Example) -> list[Example]:
    documents = _documents(_built_once(settings, planned).loaded)
    options = settings["chat_options"]
    return [{"requests": [request_of(each, options) for each in own]} for own in documents]


def summarize(settings: HarnessSettings, planned: Example, samples: list[Sample]) -> Scores:
    loaded = _built_once(settings, planned).loaded
    output = evaluator.evaluate(
        _Replay(_documents(loaded), samples),
        loaded,
        limit=settings["limit"],
        bootstrap_iters=0,
        confirm_run_unsafe_code=settings["confirm_run_unsafe_code"],
    )
    metrics, directions = {}, dict[str, bool]()
    for name, values in output["results"].items():
        group = loaded["groups"].get(name)
        subtasks = [task.task_name for task in group.get_all_tasks()] if group else [name]
        for key, value in values.items():
            metric, comma, chosen = key.partition(",")
            if comma and isinstance(value, numbers.Real) and not metric.endswith("_stderr"):
                rows = (row for subtask in subtasks for row in output["samples"][subtask])
                parts = [row[metric] for row in rows if row["filter"] == chosen and metric in row]
                full = f"{name}/{metric}" + ("" if chosen == "none" else f".{chosen}")
                metrics[full] = _estimate(full, float(value), parts)
                direction = output["higher_is_better"].get(name, {}).get(metric)
                directions |= {full: direction} if isinstance(direction, bool) else {}
    return Scores(metrics, list(_samples(output)), sum(column(samples, "truncated")), directions)


def summarize_some(
    settings: HarnessSettings, planned: Example, samples: Mapping[int, Sample]
) -> Scores:
    """Score only some documents. The harness still filters all, so the others get blank answers."""
    loaded, chosen = _built_once(settings, planned).loaded, defaultdict(list)
    documents = _documents(loaded)
    for first, *_ in (documents[index] for index in samples):
        chosen[first.task_name].append((first.doc_id, first.doc))
    blank = {"logprob": 0.0, "tokens": 1, "greedy_tokens": 0, "text": ""}
    filled = [
        samples.get(index) or {"answers": [blank] * len(instances), "truncated": False}
        for index, instances in enumerate(documents)
    ]
    for name, task in loaded["tasks"].items():
        task.doc_iterator = lambda name=name, **_: iter(chosen[name])
    try:
        return summarize(settings, planned, filled)
    finally:
        for task in loaded["tasks"].values():
            del task.doc_iterator


def _built_once(settings: HarnessSettings, planned: Example) -> Built:
    key = digest([settings, planned])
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


def _documents(loaded: dict[str, Any]) -> list[list[Any]]:
    """Group the harness's requests ("instances") by document, each as often as it is repeated."""
    documents = defaultdict[tuple[str, int], list[Any]](list)
    for name, task in loaded["tasks"].items():
        for instance in task.instances:
            documents[name, instance.doc_id] += [instance] * instance.repeats
    return list(documents.values())


class _Replay(LM):  # type: ignore[misc]
    """A model for the harness that gives the answers that we have already computed."""

    def __init__(self, documents: list[list[Any]], samples: list[Sample]) -> None:
        super().__init__()
        self._answers = defaultdict[int, list[Sample]](list)
        for instances, sample in zip(documents, samples, strict=True):
            for instance, answer in zip(instances, sample["answers"], strict=True):
                instance.resps, instance.filtered_resps = [], {}  # from the previous checkpoint
                self._answers[id(instance)].append(answer)

    def _take(self, instances: list[Any]) -> list[Sample]:
        return [self._answers[id(instance)].pop(0) for instance in instances]

    def loglikelihood(self, requests: list[Any]) -> list[tuple[float, bool]]:
        return [(a["logprob"], a["greedy_tokens"] == a["tokens"]) for a in self._take(requests)]

    def loglikelihood_rolling(self, requests: list[Any]) -> list[float]:
        return column(self._take(requests), "logprob")

    def generate_until(self, requests: list[Any]) -> list[str]:
        return column(self._take(requests), "text")


def _estimate(name: str, value: float, parts: list[Any]) -> Metric:
    """Wrap the harness's value. It gets an interval if one of our formulas reproduces it."""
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
            sample = {key: row[key] for key in ("doc_id", "filter", "target", *row["metrics"])}
            sample["prompt"] = shown(row["arguments"][0][0])[-_PROMPT_KEPT:]
            sample["responses"] = row["filtered_resps"]
            if isinstance(written := row["resps"][0][0], str):
                sample["output"] = written
                sample |= {"repeats": row["resps"][0]} if len(row["resps"][0]) > 1 else {}
            yield json.loads(json.dumps({"task": task} | sample, default=_as_json))


def _as_json(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
