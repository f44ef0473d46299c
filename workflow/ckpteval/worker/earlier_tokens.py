"""Finds the tasks that this tokenizer encoded differently before revision 1. It reads no weights.

The controller runs this in a process of its own, since it imports transformers.
"""

import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ckpteval.core.files import read_json_object
from ckpteval.core.records import Location, PlannedCheckpoint, TokenFindings, TokenQuestion
from ckpteval.core.settings import Resources
from ckpteval.core.worker_calls import serve
from ckpteval.tasks import TASK_TYPES, requests
from ckpteval.tasks.base import Example, Task
from ckpteval.tasks.requests import Continuation, Document, Generate, Prompt, Reply, Request
from ckpteval.worker.engine.tokenization import Encoder, Pair
from ckpteval.worker.models import MODEL_TYPES
from ckpteval.worker.models.mistral_tokens import MistralEncoder, MistralTokenizer
from ckpteval.worker.runtime import Runtime

_EXAMPLES_AT_ONCE = 64


class _EarlierEncoder(Encoder):
    """Tokenises as revision 0 did, which used the harness's rules for every task."""

    def text(self, prompt: Prompt) -> str:
        if isinstance(prompt, str | requests.Chat):  # revision 0 had no `Chat`
            return super().text(prompt)
        return self._applied(prompt, open_reply=True)

    def pair(self, request: Request) -> Pair:
        if not isinstance(request, Reply):
            pair = super().pair(request)
            return pair._replace(special=pair.context != "")
        whole = self._applied(request.messages[: request.turn + 1], open_reply=False)
        opened = self._applied(request.messages[: request.turn], open_reply=True)
        context = os.path.commonprefix([opened, whole])  # noqa: RUF071 (these are not paths)
        return Pair(context.rstrip(" "), whole, special=False)

    def _join(self, request: Request, pair: Pair, known: dict[str, Any]) -> tuple[Any, int]:
        return super()._join(Document("", as_harness=True), pair, known)

    def _applied(self, messages: Sequence[requests.Message], *, open_reply: bool) -> str:
        turns = [{"role": each.role, "content": each.content} for each in messages]
        apply = self.tokenizer.apply_chat_template
        return str(apply(turns, tokenize=False, add_generation_prompt=open_reply))


class _Comparison:
    def __init__(self, tokenizer: Any, *, is_seq2seq: bool) -> None:
        self._is_seq2seq = is_seq2seq
        self._asks_date = "strftime_now" in str(getattr(tokenizer, "chat_template", ""))
        is_mistral = isinstance(tokenizer, MistralTokenizer)
        self._now = MistralEncoder(tokenizer) if is_mistral else Encoder(tokenizer)
        self._before = self._now if is_mistral else _EarlierEncoder(tokenizer)

    def cause(self, task: Task, examples: list[Example]) -> str | None:
        """Say why the task's tokens differ from revision 0's, in the words of `TokenFindings`."""
        for start in range(0, len(examples), _EXAMPLES_AT_ONCE):
            batch = examples[start : start + _EXAMPLES_AT_ONCE]
            try:
                cause = next(self._in([r for e in batch for r in task.requests(e)]), None)
            except Exception:  # we now refuse input that revision 0 dropped, or the task never ran
                cause = "conversation" if task.uses_chat() else "boundary"
            if cause:
                return cause
        return None

    def _in_prompts(self, prompts: Sequence[Prompt]) -> Iterator[str]:
        chats = [each for each in prompts if not isinstance(each, str)]
        texts = list(map(self._before.text, chats))
        if texts != list(map(self._now.text, chats)):
            yield "date" if self._asks_date else "conversation"
        pairs = zip(self._now.prompts(chats), self._now.prompts(texts), strict=True)
        if not (self._is_seq2seq or all(np.array_equal(*pair) for pair in pairs)):
            yield "chat_start"

    def _in(self, asked: Sequence[object]) -> Iterator[str]:
        prompts = [r.prompt for r in asked if isinstance(r, Continuation | Generate)]
        yield from self._in_prompts(prompts)
        requests = [r for r in asked if isinstance(r, Request)]
        if self._is_seq2seq or not requests:  # seq2seq always tokenised answers on their own
            return
        earlier = [r if isinstance(r, Reply) else r._replace(as_harness=True) for r in requests]
        both = zip(requests, self._now.tokens(requests), self._before.tokens(earlier), strict=True)
        for request, now, before in both:
            if now[1] == before[1] and np.array_equal(now[0], before[0]):
                continue
            if isinstance(request, Reply):
                yield "date" if self._asks_date else "conversation"
            yield "start" if isinstance(request, Document) else "boundary"


def _end_texts(tokenizer: Any, folder: str) -> list[str]:
    """Return the texts of the end tokens that decoding does not leave out."""
    settings = read_json_object(f"{folder}/generation_config.json")
    settings = settings or read_json_object(f"{folder}/config.json")
    ends = settings.get("eos_token_id")
    others = set([ends] if isinstance(ends, int) else ends or ()) - {tokenizer.eos_token_id}
    return [text for end in others if (text := tokenizer.decode([end], skip_special_tokens=True))]


def answer(question: TokenQuestion) -> TokenFindings:
    # Loading a tokenizer needs no more of a checkpoint than this.
    planned = PlannedCheckpoint.model_construct(model=question.model, inputs={})  # type: ignore[call-arg]
    files = Location(path="", run_dir="", weights=[], parts=question.parts, stamps={})
    runtime = Runtime(Resources(), contextlib.nullcontext)
    tokenizer = MODEL_TYPES[question.model_type](planned, files, runtime, dict).load_tokenizer()
    folder = question.parts.get("config")
    is_seq2seq = bool(
        folder and read_json_object(f"{folder}/config.json").get("is_encoder_decoder")
    )
    comparison, causes = _Comparison(tokenizer, is_seq2seq=is_seq2seq), {}
    for name, (settings, examples) in question.tasks.items():
        task = TASK_TYPES[settings["type"]].model_validate(settings)
        causes[name] = comparison.cause(task, examples)
    return TokenFindings(causes=causes, end_texts=_end_texts(tokenizer, folder) if folder else None)


if __name__ == "__main__":
    serve(TokenQuestion, answer)
