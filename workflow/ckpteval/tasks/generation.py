"""Whether the model writes the right answer."""

import contextlib
import importlib.util
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveInt,
    model_validator,
)

from ckpteval.core.errors import UserError, missing_extra
from ckpteval.core.settings import Regex, Seconds, Strings
from ckpteval.tasks.base import Example, Sample, Scores, column
from ckpteval.tasks.conversations import prompt_in
from ckpteval.tasks.fields import list_field, texts_of
from ckpteval.tasks.grading import (
    LINE_FIELDS,
    MATH,
    UNFINISHED,
    VOTE,
    Grader,
    answer_after,
    checked_metric,
)
from ckpteval.tasks.judge import GRADE, JUDGE_FIELDS, UNPARSED, Judge
from ckpteval.tasks.prompted import PromptedTask, as_text, require_text
from ckpteval.tasks.requests import Chat, Decoding, Generate, Generated, Message, Prompt
from ckpteval.tasks.rows import Row, as_json_data
from ckpteval.tasks.scorer import SCORE, Scorer
from ckpteval.tasks.templates import render, render_varying
from ckpteval.tasks.text_metrics import SQUAD, TEXT_METRICS, Normalization

DECIDING = (SCORE, MATH, "exact_match")
"""The first of these metrics that a task has says whether an output is right."""

_MOST_SAMPLES = 1024


class Generation(PromptedTask):
    """Generates text after the prompt and compares it with the target."""

    NOT_IN_KEY: ClassVar = PromptedTask.NOT_IN_KEY | {
        *("target", "targets", "messages", "scorer", "depends_on", "timeout", "judge")
    }
    SCORING_ONLY: ClassVar = frozenset({"extract", "normalize", "metrics"})
    RESERVED: ClassVar = PromptedTask.RESERVED | LINE_FIELDS | JUDGE_FIELDS | frozenset(DECIDING)

    type: Literal["generation"]
    prompt: str | None = None
    """A template for the prompt."""
    messages: str | None = None
    """The field that holds a conversation, whose next turn is generated."""
    target: str | None = None
    """A template for the right answer."""
    targets: str | None = None
    """The field that holds several right answers."""
    max_new_tokens: PositiveInt = 256
    """The longest output, in tokens."""
    stop: Strings = Field(default=["\n\n"])
    """Texts that end a generation, as the model's end token does."""
    thinking: Annotated[str, Field(min_length=1)] | None = None
    """The text that ends the model's thinking, such as </think>. The answer is what follows."""
    temperature: NonNegativeFloat = 0.0
    """0 is greedy. Above it tokens are sampled, with a seed for each row."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Sample only from the likeliest tokens that add up to this probability."""
    top_k: PositiveInt | None = None
    """Sample only from this many of the likeliest tokens."""
    seed: NonNegativeInt = 0
    """The seed for sampling."""
    samples: Annotated[int, Field(ge=1, le=_MOST_SAMPLES)] = 1
    """How many outputs to sample for each row."""
    extract: Regex | None = None
    """Compare only this pattern's first match (its group, if it has one), in output and target."""
    normalize: bool | list[Normalization] = False
    """Steps to apply to the output and the target. True means all except `number`."""
    metrics: list[Annotated[str, AfterValidator(checked_metric)]] = Field(default=["exact_match"])
    """Besides `exact_match`: f1, rouge_l, bleu, chrf, wer, cer, math, pass@K and maj@K."""
    scorer: str | None = None
    """file.py:score, where score(row, output) returns a number, a bool, a dict of them or None."""
    depends_on: Strings = Field(default=[])
    """Files, folders or globs that the scorer reads: a change to them scores the text again."""
    timeout: Annotated[Seconds, Field(gt=0)] = 30.0
    """The time limit for each call of the scorer."""
    judge: Judge | None = None
    """A language model that grades each output: at a `url`, or a local one."""

    _kept_scorer: Scorer | None = None

    @model_validator(mode="before")
    @classmethod
    def _no_default_stop_after_thinking(cls, data: Any) -> Any:
        """A chat model that thinks ends its own turn, often after several paragraphs."""
        is_chat = isinstance(data, dict) and (data.get("chat") or data.get("messages"))
        return {"stop": []} | data if is_chat and data.get("thinking") else data

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if (self.prompt is None) == (self.messages is None):
            raise ValueError("give either `prompt` (a template) or `messages` (a field)")
        if self.messages is not None and self.fewshot:
            raise ValueError("`fewshot` needs `prompt`, not `messages`")
        given = (self.target is not None) + (self.targets is not None)
        if given > 1 or not (given or self.messages or self.is_graded_otherwise()):
            raise ValueError("give either `target` (a template) or `targets` (a field with a list)")
        if not self.has_targets() and self.fewshot and self.fewshot.count:
            raise ValueError("`fewshot` needs a `target` to show as each example's answer")
        if self.temperature == 0 and (self.top_p < 1 or self.top_k):
            raise ValueError("`top_p` and `top_k` need a `temperature` above 0")
        if self.temperature == 0 and self.samples > 1:
            raise ValueError("`samples` needs a `temperature` above 0, or all would be the same")
        if self.scorer is None and self.model_fields_set & {"depends_on", "timeout"}:
            raise ValueError("`depends_on` and `timeout` are for a `scorer`")
        for name in self.metrics if "metrics" in self.model_fields_set else ():
            vote = VOTE.fullmatch(name)
            if vote and int(vote[2]) > self.samples:
                raise ValueError(f"{name} needs `samples: {vote[2]}` or more")
            if not (self.has_targets() or (vote and self.scorer)):
                raise ValueError(f"{name} needs a `target`" + " or a `scorer`" * bool(vote))
        return self

    def is_graded_otherwise(self) -> bool:
        """Check whether something other than a target grades the outputs."""
        return self.scorer is not None or self.judge is not None

    def has_targets(self) -> bool:
        """With nothing else to grade by, a conversation's last reply is its target."""
        return (self.target, self.targets) != (None, None) or not self.is_graded_otherwise()

    def uses_chat(self) -> bool:
        return self.chat or self.messages is not None

    def generates(self, examples: list[Example]) -> bool:
        return True

    def files(self) -> list[Path]:
        scorer = self._scorer()
        return super().files() + (scorer.files() if scorer else [])

    def render(self, rows: list[Row]) -> list[Example]:
        return list(map(self._example, rows))

    def _example(self, row: Row) -> Example:
        if self.messages is None:
            assert self.prompt is not None
            return {"prompt": render(self.prompt, row, "prompt"), "targets": self._targets(row, "")}
        conversation, reply = prompt_in(row, self.messages)
        shown = as_text(tuple(Message(*turn) for turn in conversation["messages"]))
        example = {"prompt": shown, "targets": self._targets(row, reply)} | conversation
        return example | ({"reply": [reply]} if self.judge and reply else {})

    def _targets(self, row: Row, reply: str) -> list[str]:
        if self.targets is not None:
            return texts_of(list_field(row, self.targets, "targets"), "targets", row)
        if self.target is not None:
            return [require_text(render_varying(self.target, row, "target"), "target", row)]
        if self.has_targets() and not reply.strip():
            raise UserError(
                f"{row.place}: the conversation does not end with a reply to compare with",
                "give the task a `target` or a `scorer`",
            )
        return [self.answer_in(reply) or reply] if self.has_targets() else []

    def annotated(self, examples: list[Example], rows: list[Row]) -> list[Example]:
        if self.is_graded_otherwise():
            code = {"scorer": scorer.digest()} if (scorer := self._scorer()) else {}
            for example, row in zip(examples, rows, strict=True):
                example |= {"row": as_json_data(row.fields), "_place": row.place, **code}
        return super().annotated(examples, rows)

    def prepare(self) -> list[Example]:
        if MATH in self.metrics and importlib.util.find_spec("math_verify") is None:
            raise missing_extra("the metric `math`", "math")
        examples = super().prepare()
        for number, example in enumerate(examples if self.has_targets() else (), 1):
            if not any(self._grader.targets(example)):
                raise UserError(
                    f"row {number}: `extract` and `normalize` leave nothing of the target "
                    f"{example['targets'][0]!r:.100}",
                    "no output could match it; use fewer `normalize` steps or another pattern",
                )
        if self.judge:
            self.judge.check(examples)
        return examples

    def solution(self, example: Example) -> str:
        return str(next(iter(example["targets"]), ""))

    def preview(self, examples: list[Example]) -> dict[str, str]:
        shown = super().preview(examples) | {
            "answer": " | ".join(self._grader.targets(examples[0])),
            "scorer": self.scorer or "",
            "judge": self.judge.prompt_for(examples[0], "<the output>") if self.judge else "",
        }
        return {label: text for label, text in shown.items() if text or label == "prompt"}

    def stops_chat_by_default(self) -> bool:
        """Check whether the default `stop` would end a chat answer at its first paragraph."""
        return self.uses_chat() and "stop" not in self.model_fields_set

    def metric_names(self) -> Collection[str] | None:
        return None if self.scorer else self._own_metrics()

    def asks_for(self, metric: str) -> bool:
        """Tell the metrics that the config names, or its scorer or judge gives, from the rest."""
        if metric == "exact_match":
            return "metrics" in self.model_fields_set and metric in self.metrics
        return metric not in (UNFINISHED, UNPARSED)

    def _own_metrics(self) -> list[str]:
        return [*self._grader.names, *((GRADE, UNPARSED) if self.judge else ())]

    def direction(self, metric: str) -> bool | None:
        if metric in (*self._own_metrics(), SCORE):
            return metric not in (UNFINISHED, UNPARSED, "wer", "cer")
        return None

    def full_prompt(self, example: Example) -> Prompt:
        if "messages" not in example:
            return super().full_prompt(example)
        return self.chat_prompt(self.turns(example), self.options(example))

    def outputs_key(self, examples: list[Example]) -> str:
        texts = [_for_key(self.full_prompt(example)) for example in examples]
        return self._key(texts, leave_out=self.NOT_IN_KEY | self.SCORING_ONLY)

    def requests(self, example: Example) -> Sequence[Generate]:
        decoding = Decoding(
            max_new_tokens=self.max_new_tokens,
            stop=tuple(filter(None, self.stop)),
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k,
            seed=self.seed,
            thinking=self.thinking or "",
        )
        return [Generate(self.full_prompt(example), decoding)] * self.samples

    def answer_in(self, output: str) -> str | None:
        """Return what follows the thinking, or None if the thinking is unfinished."""
        return answer_after(self.thinking, output)

    def score(self, example: Example, answers: Sequence[Generated]) -> Sample:
        return self._grader.line(example, answers)

    def score_again(self, example: Example, sample: Sample) -> Sample:
        return self.score(example, generated_in(sample))

    def summarize(self, prepared: list[Example], samples: list[Sample]) -> Scores:
        return Scores(self._grader.metrics(samples), samples, sum(column(samples, "truncated")))

    def finish(self, examples: list[Example], scores: Scores) -> Scores:
        """Run the scorer. It comes last, so that a job can store the text if the scorer fails."""
        if scorer := self._kept_scorer or self._scorer():
            pairs = list(zip(examples, map(generated_in, scores.samples), strict=True))
            taken = {*self.RESERVED.difference(DECIDING), *self._grader.names}
            with scorer.checked(examples[0]["scorer"], keep=scorer is self._kept_scorer):
                given = [
                    [scorer.scores(example, self.answer_in(g.text), taken) for g in own]
                    for example, own in pairs
                ]
            if not any(map(any, given)):
                raise UserError(f"the scorer {self.scorer} returned None for every output")
            scores = self.summarize(examples, self._grader.lines_with_scorer(pairs, given))
        return super().finish(examples, scores)

    @contextlib.contextmanager
    def finishing_often(self) -> Iterator[None]:
        """Keep the scorer's process, and what it has returned."""
        self._kept_scorer = scorer = self._scorer()
        try:
            with contextlib.closing(scorer) if scorer else contextlib.nullcontext():
                yield
        finally:
            self._kept_scorer = None

    def _scorer(self) -> Scorer | None:
        return Scorer(self.scorer, self.depends_on, self.timeout) if self.scorer else None

    @property
    def _grader(self) -> Grader:
        asked = ["exact_match", *self.metrics]
        compared = [name for name in (*TEXT_METRICS, MATH) if name in asked and self.has_targets()]
        return Grader(
            compared=compared,
            votes=list(dict.fromkeys(filter(VOTE.fullmatch, self.metrics))),
            thinking=self.thinking,
            extract=self.extract,
            steps=SQUAD if self.normalize is True else self.normalize or (),
            has_scorer=self.scorer is not None,
        )


def outputs_in(sample: Sample) -> list[str]:
    """List the texts in a line of samples.jsonl, thinking included."""
    return list(sample["outputs"]) if "outputs" in sample else [sample["output"]]


def is_right(sample: Sample) -> bool | None:
    """Say whether a line's first output is right. None means that nothing has graded it."""
    scores = sample["scores"][0] if "outputs" in sample else sample
    found = (scores.get(name) for name in DECIDING)
    return next((value >= 1 for value in found if isinstance(value, int | float)), None)


def generated_in(sample: Sample) -> list[Generated]:
    ends = sample["ended_by"] if "outputs" in sample else [sample.get("ended_by", "")]
    pairs = zip(outputs_in(sample), ends, strict=True)
    return [Generated(text, sample["truncated"], ended_by) for text, ended_by in pairs]


def _for_key(prompt: Prompt) -> object:
    if isinstance(prompt, Chat):
        return [_for_key(prompt.messages), prompt.options]
    return prompt if isinstance(prompt, str) else [m if m.original else m[:2] for m in prompt]
