"""How likely the model finds a given answer, teacher-forced."""

from collections.abc import Collection, Sequence
from itertools import islice
from typing import Any, ClassVar, Literal, Self

from pydantic import model_validator

from ckpteval.core.errors import UserError
from ckpteval.tasks import estimates
from ckpteval.tasks.base import Example, Scores, Subject
from ckpteval.tasks.fields import list_field
from ckpteval.tasks.prompted import PromptedTask, as_text, require_text
from ckpteval.tasks.requests import Likelihood, Message, Reply, Request
from ckpteval.tasks.rows import Row
from ckpteval.tasks.templates import render, render_varying


class Completion(PromptedTask):
    """Scores `target` after `prompt`, or the assistant's turns in `messages`."""

    NOT_IN_KEY: ClassVar = PromptedTask.NOT_IN_KEY | {"target", "messages"}

    type: Literal["completion"]
    prompt: str | None = None
    target: str | None = None
    messages: str | None = None
    """The field that holds a list of {role, content}. A turn with `weight: 0` is not scored."""

    @model_validator(mode="after")
    def _one_form(self) -> Self:
        given = (self.prompt is not None, self.target is not None, self.messages is not None)
        if given not in ((True, True, False), (False, False, True)):
            raise ValueError("give either `prompt` and `target`, or `messages`")
        if self.messages is not None and self.fewshot:
            raise ValueError("`fewshot` needs `prompt` and `target`, not `messages`")
        return self

    def uses_chat(self) -> bool:
        return self.chat or self.messages is not None

    def render(self, rows: list[Row]) -> list[Example]:
        if self.messages is not None:
            return [_conversation(row, self.messages) for row in rows]
        assert self.prompt is not None and self.target is not None
        return [
            {
                "prompt": render(self.prompt, row, "prompt"),
                "target": require_text(render_varying(self.target, row, "target"), "target", row),
            }
            for row in rows
        ]

    def solution(self, example: Example) -> str:
        return str(example["target"])

    def preview(self, examples: list[Example]) -> dict[str, str]:
        if self.messages is None:
            return super().preview(examples)
        return {"messages": as_text(self._turns(examples[0]))}

    def metric_names(self) -> Collection[str]:
        return ("loss", "perplexity", "token_acc", "acc", "target_perplexity")

    def evaluate(self, examples: list[Example], subject: Subject) -> Scores:
        groups = [self._requests(example) for example in examples]
        requests = [request for group in groups for request in group]
        answers = iter(subject.engine(chat=self.uses_chat()).score(requests, self.max_length))
        samples = [_sample(list(islice(answers, len(group)))) for group in groups]
        nats = [-sample["logprob"] for sample in samples]
        tokens = [sample["tokens"] for sample in samples]
        loss = estimates.ratio(nats, tokens)
        metrics = {
            "loss": loss,
            "perplexity": estimates.exponential(loss),
            "token_acc": estimates.ratio([sample["greedy_tokens"] for sample in samples], tokens),
            "acc": estimates.proportion([sample["acc"] for sample in samples]),
            "target_perplexity": estimates.exponential(estimates.mean(nats)),
        }
        return Scores(metrics, samples, sum(sample["truncated"] for sample in samples))

    def _turns(self, example: Example) -> tuple[Message, ...]:
        turns = [Message(*turn) for turn in example["messages"]]
        return (*([] if turns[0].role == "system" else self.opening()), *turns)

    def _requests(self, example: Example) -> Sequence[Request]:
        if "messages" not in example:
            return self.continuations(example, [example["target"]])
        turns = self._turns(example)
        added = len(turns) - len(example["messages"])
        return [Reply(turns, added + index) for index in example["scored"]]


def _sample(parts: list[Likelihood]) -> dict[str, Any]:
    tokens, greedy = sum(p.tokens for p in parts), sum(p.greedy_tokens for p in parts)
    return {
        "logprob": sum(part.logprob for part in parts),
        "tokens": tokens,
        "greedy_tokens": greedy,
        "acc": int(greedy == tokens),
        "truncated": any(part.truncated for part in parts),
    }


def _conversation(row: Row, field: str) -> Example:
    # "interactions", "text" and "only_last" are mistral-finetune's.
    other = field == "messages" and row.fields.get(field) is None and "interactions" in row.fields
    turns = list_field(row, "interactions" if other else field, "messages")
    for number, turn in enumerate(turns, 1):
        if isinstance(turn, dict) and turn.get("content") is None:
            turn = turns[number - 1] = turn | {"content": turn.get("text")}
        keys = ("role", "content")
        if not (isinstance(turn, dict) and all(isinstance(turn.get(key), str) for key in keys)):
            raise UserError(f'{row.place}: message {number} needs a "role" and a "content" text')
    replies = [i for i, turn in enumerate(turns) if turn["role"] == "assistant"]
    wanted = replies[-1:] if row.fields.get("only_last") is True else replies
    scored = [i for i in wanted if turns[i].get("weight") != 0]
    if not scored or scored[0] == 0:
        raise UserError(
            f"{row.place}: the conversation has no assistant turn to score, or starts with one",
            'each needs a message with the role "assistant", after at least one other',
        )
    return {"messages": [[turn["role"], turn["content"]] for turn in turns], "scored": scored}
