"""Turns a generation task's stored samples, and the judge's replies to them, into metrics."""

from collections.abc import Mapping, Sequence
from statistics import fmean

from ckpteval.core.errors import UserError, abridged, count
from ckpteval.core.replies import Replies
from ckpteval.tasks.base import Example, Sample, Scores
from ckpteval.tasks.categories import indices_by_category
from ckpteval.tasks.estimates import of_rows
from ckpteval.tasks.generation import Generation, outputs_in
from ckpteval.tasks.judge import GRADE, UNPARSED

_MOST_UNPARSED = 0.25


class Judging:
    def __init__(self, task: Generation, examples: list[Example], samples: list[Sample]) -> None:
        assert task.judge
        self._judge, self._examples, self._samples = task.judge, examples, samples
        self._by_row = [
            # Unfinished thinking is no answer, so the judge sees an empty one.
            [task.judge.prompt_for(example, task.answer_in(o) or "") for o in outputs_in(sample)]
            for example, sample in zip(examples, samples, strict=True)
        ]

    def prompts(self) -> list[str]:
        return [prompt for prompts in self._by_row for prompt in prompts]

    def scores(self, stored: Replies, refused: Mapping[str, str]) -> Scores:
        """Return the judge's metrics, and the samples with its replies and grades added.

        `refused` says why the judge has given no reply, by prompt.
        """
        replies = [list(map(stored.get, prompts)) for prompts in self._by_row]
        grades = [list(map(self._judge.grade_in, own)) for own in replies]
        self._require_grades(grades, stored, refused)
        columns: dict[str, list[float | None]] = {
            GRADE: [_mean_of_graded(own) for own in grades],
            UNPARSED: [own.count(None) / len(own) for own in grades],
        }
        metrics = {name: of_rows(values) for name, values in columns.items()}
        for category, indices in indices_by_category(self._examples).items():
            for name, values in columns.items():
                if any(values[index] is not None for index in indices):
                    metrics[f"{name}.{category}"] = of_rows([values[index] for index in indices])
        samples = []
        for index, sample in enumerate(self._samples):
            said = (
                {"judge_replies": replies[index], "judge_grades": grades[index]}
                if "outputs" in sample
                else {"judge_reply": replies[index][0]}
            )
            samples.append(sample | said | {name: own[index] for name, own in columns.items()})
        return Scores(metrics, samples)

    def _require_grades(
        self, grades: list[list[float | None]], stored: Replies, refused: Mapping[str, str]
    ) -> None:
        ungraded = [
            (example["_place"], prompt)
            for example, prompts, own in zip(self._examples, self._by_row, grades, strict=True)
            for prompt, grade in zip(prompts, own, strict=True)
            if grade is None
        ]
        if len(ungraded) <= _MOST_UNPARSED * (total := sum(map(len, grades))):
            return
        problem = f"the judge gave no grade for {len(ungraded):,} of {count(total, 'output')}"
        place, prompt = ungraded[0]
        if prompt in refused:
            raise UserError(f"{problem}; for {place} it {refused[prompt]}")
        raise UserError(
            f"{problem}; for {place} it wrote {abridged(stored.get(prompt) or '', 300)!r}",
            "change judge.extract, which reads the stored replies again; or else judge.prompt, or "
            "judge.max_tokens if the replies are cut short",
        )


def _mean_of_graded(grades: Sequence[float | None]) -> float | None:
    graded = [grade for grade in grades if grade is not None]
    return fmean(graded) if graded else None
