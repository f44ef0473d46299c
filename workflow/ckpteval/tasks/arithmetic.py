"""Whether a grok model has learned its operator."""

from collections.abc import Collection
from pathlib import Path
from typing import Literal

from ckpteval.core.digest import digest
from ckpteval.core.errors import Unsuited, UserError
from ckpteval.tasks import estimates
from ckpteval.tasks.base import Example, Scores, Subject, Task
from ckpteval.tasks.equations import END, equations
from ckpteval.tasks.requests import Continuation


class Arithmetic(Task):
    """Scores the answer and the closing token of each equation in the run's own split."""

    type: Literal["arithmetic"]
    split: Literal["validation", "train", "all"] = "validation"

    def files(self) -> list[Path]:
        return []

    def prepare(self) -> list[Example]:
        return []

    def preview(self, examples: list[Example]) -> dict[str, str]:
        return {"equations": f"{self.split}, by each run's math_operator and train_data_pct"}

    def metric_names(self) -> Collection[str]:
        return ("loss", "acc")

    def evaluate(self, examples: list[Example], subject: Subject) -> Scores:
        arguments = subject.run_args()
        if not {"math_operator", "train_data_pct"} <= arguments.keys():
            raise Unsuited(
                "a grok model",
                f"{subject.member.model_type} model with no math_operator or train_data_pct",
            )
        rows = equations(str(arguments["math_operator"]))
        trained = round(len(rows) * (arguments["train_data_pct"] / 100))
        rows = {"train": rows[:trained], "validation": rows[trained:], "all": rows}[self.split]
        if not rows:
            raise UserError(f"train_data_pct leaves no {self.split} equations")
        requests = [
            Continuation(f"{END} {question}", f" {answer} {END}") for question, answer in rows
        ]
        scored = subject.engine(chat=False).score(requests, None)
        samples: list[Example] = [
            {
                "prompt": question,
                "target": answer,
                "loss": -each.logprob / each.tokens,
                "acc": int(each.greedy_tokens == each.tokens),
            }
            for (question, answer), each in zip(rows, scored, strict=True)
        ]
        losses, hits = ([sample[name] for sample in samples] for name in ("loss", "acc"))
        metrics = {"loss": estimates.mean(losses), "acc": estimates.proportion(hits)}
        return Scores(metrics, samples, examples_key=digest(rows))
