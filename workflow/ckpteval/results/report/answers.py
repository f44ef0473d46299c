"""Reading a result's questions, answers and scores, whatever the type of its task."""

from functools import cached_property
from itertools import islice

from ckpteval.config.project import Project
from ckpteval.config.schema import Config
from ckpteval.core.errors import abridged
from ckpteval.core.store import Row
from ckpteval.results.analysis.flips import answer_in, example_at, samples_behind
from ckpteval.results.report.values import Json, number
from ckpteval.results.table import Curve, MetricRow
from ckpteval.tasks.judge import GRADE

_LONGEST = 1000
_MOST_OUTPUTS = 4
_OF_EACH_OUTPUT = ("outputs", "predictions", "ended_by", "scores")
_OF_GENERATIONS = ("score", "math", GRADE, "exact_match")
_SETTINGS = ("scorer", "judge")
_NO_SAMPLES = ("python", "command", "logged", "composite")


def scoring_curve(config: Config, curves: list[Curve]) -> Curve | None:
    """Choose the metric of a task that says whether an example is right. Prefer the primary."""
    kind = config.tasks[curves[0].points[0].stored_as[0]].type
    if kind == "generation":
        by_name = {curve.metric: curve for curve in curves}
        fit = [by_name[name] for name in _OF_GENERATIONS if name in by_name] or curves
    else:
        fit = [curve for curve in curves if curve.points[0].metric.formula == "proportion"]
    if kind in _NO_SAMPLES or not fit:
        return None
    return next((curve for curve in fit if curve.name == config.primary), fit[0])


class Answers:
    """What one checkpoint answered to each example of a task."""

    def __init__(self, project: Project, point: MetricRow, samples: list[Row]) -> None:
        task = point.stored_as[0]
        self._task, self._metric = project.config.tasks[task], point.metric_name
        self._samples, examples = samples_behind(point, samples), project.examples[task]
        has_rows = len(examples) == len(self._samples) and not self._task.HAS_SUBTASKS
        self._examples = examples if has_rows else None
        name = self._metric.partition(".")[0]  # the harness appends the name of its filter
        scores = [sample.get(name) for sample in self._samples]
        self.scores = [float(s) if isinstance(s, int | float) else None for s in scores]
        if set(self.scores) == {None}:
            self.scores = []

    def question(self, index: int) -> Json:
        """The example's texts by label, as `ckpteval check` shows them."""
        if self._examples:
            example = self._example(index)
            texts = {k: v for k, v in self._task.preview([example]).items() if k not in _SETTINGS}
            texts |= {"category": example["category"]} if "category" in example else {}
        else:
            sample = self._samples[index]
            texts = {"prompt": sample.get("prompt", ""), "answer": sample.get("target", "")}
        return {"texts": {label: _short(text) for label, text in texts.items()}}

    def answer(self, index: int) -> Json:
        sample = self._samples[index]
        answer: Json = {"score": number(self.scores[index])}
        if "outputs" not in sample:
            return answer | {
                "outputs": [self._only_output(index) | _said(sample.get("judge_reply"))]
            }
        each = zip(*(sample[name] for name in _OF_EACH_OUTPUT), strict=True)
        outputs = [
            _output(text, extracted, ended_by) | {"score": number(scores.get(self._metric))}
            for text, extracted, ended_by, scores in islice(each, _MOST_OUTPUTS)
        ]
        replies = zip(sample.get("judge_replies", ()), sample.get("judge_grades", ()), strict=True)
        for output, (reply, grade) in zip(outputs, replies, strict=False):
            output |= _said(reply) | ({"score": number(grade)} if self._metric == GRADE else {})
        return answer | {"outputs": outputs, "outputCount": len(sample["outputs"])}

    def _only_output(self, index: int) -> Json:
        sample = self._samples[index]
        text = answer_in(self._example(index), sample, self._metric == "acc_norm")
        extracted = sample.get("prediction")
        if responses := sample.get("responses"):  # the harness's: texts, or a pair for each choice
            if isinstance(responses[0], str):
                extracted = responses[0]
            elif len(responses) > 1:
                text = f"choice {responses.index(max(responses))}"
        elif isinstance(text, int):
            text = self._class_names.get(text, f"class {text}")
        return _output(text, extracted, sample.get("ended_by"))

    @cached_property
    def _class_names(self) -> dict[int, object]:
        """A classifier's lines have each class's index, and its examples the data's label."""
        if not self._examples:
            return {}
        pairs = zip(self._samples, self._examples, strict=True)
        return {sample["label"]: example["label"] for sample, example in pairs}

    def _example(self, index: int) -> Row:
        return example_at(self._examples, index) if self._examples else {}


def _output(text: object, extracted: object, ended_by: str | None) -> Json:
    output: Json = {} if text is None else {"text": _short(text)}
    if extracted not in (None, text, str(text).strip()):
        output["extracted"] = _short(extracted)
    return output | ({"cut": True} if ended_by == "length" else {})


def _said(reply: str | None) -> Json:
    return {} if reply is None else {"judge": _short(reply)}


def _short(text: object) -> str:
    return abridged(str(text), _LONGEST)
