"""Whether a grok model has learned its operator."""

from collections.abc import Sequence
from typing import Literal

from ckpteval.core.digest import digest
from ckpteval.core.errors import Unsuited, UserError
from ckpteval.tasks import estimates
from ckpteval.tasks.base import CheckpointReader, Example, Sample, Scores, Task, column
from ckpteval.tasks.equations import END, equations
from ckpteval.tasks.requests import Continuation, Likelihood


class Arithmetic(Task):
    """Scores the answer and the closing token of each equation in the run's own split."""

    METRICS = ("loss", "acc")

    type: Literal["arithmetic"]
    split: Literal["validation", "train", "all"] = "validation"
    """Which of the run's equations to score."""

    def preview(self, examples: list[Example]) -> dict[str, str]:
        return {"equations": f"{self.split}, by each run's math_operator and train_data_pct"}

    def examples_for(self, prepared: list[Example], checkpoint: CheckpointReader) -> list[Example]:
        arguments = checkpoint.run_args()
        if not {"math_operator", "train_data_pct"} <= arguments.keys():
            raise Unsuited(
                "a grok model",
                f"{checkpoint.planned.model_type} model with no math_operator or train_data_pct",
            )
        rows = equations(str(arguments["math_operator"]))
        trained = round(len(rows) * (arguments["train_data_pct"] / 100))
        rows = {"train": rows[:trained], "validation": rows[trained:], "all": rows}[self.split]
        if not rows:
            raise UserError(f"train_data_pct leaves no {self.split} equations")
        return [{"prompt": question, "target": answer} for question, answer in rows]

    def requests(self, example: Example) -> Sequence[Continuation]:
        return [Continuation(f"{END} {example['prompt']}", f" {example['target']} {END}")]

    def score(self, example: Example, answers: Sequence[Likelihood]) -> Sample:
        logprob, tokens, greedy_tokens, _ = answers[0]
        return example | {"loss": -logprob / tokens, "acc": int(greedy_tokens == tokens)}

    def summarize(self, prepared: list[Example], samples: list[Sample]) -> Scores:
        losses, hits = column(samples, "loss"), column(samples, "acc")
        metrics = {"loss": estimates.mean(losses), "acc": estimates.proportion(hits)}
        rows = [(sample["prompt"], sample["target"]) for sample in samples]
        return Scores(metrics, samples, examples_key=digest(rows))
