"""Text to tokens, by lm-evaluation-harness's rules. Done once per tokenizer, not per checkpoint."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jinja2
import numpy as np

from ckpteval.core.errors import UserError
from ckpteval.tasks.requests import Continuation, Document, Message, Prompt, Reply, Request
from ckpteval.worker.engine.forest import Forest
from ckpteval.worker.engine.spans import Span, Tokens, windows

_TEXTS_AT_ONCE = 512


@dataclass(frozen=True)
class Encoded:
    spans: list[Span]
    bounds: list[int]
    """Request i has the spans from bounds[i] up to bounds[i + 1]."""
    truncated: list[bool]

    @cached_property
    def forest(self) -> Forest:
        return Forest([span.inputs for span in self.spans], [span.scored for span in self.spans])

    @cached_property
    def highest_token(self) -> int:
        return max(int(span.tokens.max()) for span in self.spans)


class Encoder:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self._requests: dict[tuple[tuple[Request, ...], int], Encoded] = {}
        self._prompts: dict[tuple[Prompt, ...], list[Tokens]] = {}

    def requests(self, requests: Sequence[Request], window: int) -> Encoded:
        key = tuple(requests), window
        if key not in self._requests:
            self._requests[key] = self._encode_requests(requests, window)
        return self._requests[key]

    def prompts(self, prompts: Sequence[Prompt]) -> list[Tokens]:
        key = tuple(prompts)
        if key not in self._prompts:
            texts = [self.text(prompt) for prompt in prompts]
            known = self._encode_all(texts, special=True)
            opened = (self._without_end(known[text], text) for text in texts)
            self._prompts[key] = [t if len(t) else self._after_start(t) for t in opened]
        return self._prompts[key]

    def _encode_requests(self, requests: Sequence[Request], window: int) -> Encoded:
        pairs = [self._pair(request) for request in requests]
        # A chat template writes its own special tokens, and an empty context gets a start token.
        special = [
            not isinstance(r, Reply) and c != "" for r, (c, _) in zip(requests, pairs, strict=True)
        ]
        known = {
            flag: self._encode_all(
                [t for pair, s in zip(pairs, special, strict=True) if s == flag for t in pair if t],
                special=flag,
            )
            for flag in (True, False)
        }
        spans, bounds, truncated = list[Span](), [0], []
        for request, (context, whole), flag in zip(requests, pairs, special, strict=True):
            tokens, first = self._join(context, whole, known[flag])
            is_document = isinstance(request, Document)
            if first >= len(tokens) and not is_document:
                raise UserError(
                    f"the tokenizer leaves no token to score at the end of {whole[-80:]!r}",
                    "the answer merges with the prompt's last token; part them with a `delimiter`",
                )
            spans += windows(tokens, first, window)
            bounds.append(len(spans))
            truncated.append(not is_document and len(tokens) > window + 1)
        if not spans:
            raise UserError("the tokenizer makes no tokens of this task's text")
        return Encoded(spans, bounds, truncated)

    def _pair(self, request: Request) -> tuple[str | None, str]:
        """The context (None for a document) and the whole text."""
        if isinstance(request, Document):
            return None, request.text
        if isinstance(request, Continuation):
            context = self.text(request.prompt)
            # Trailing space goes with the answer, since tokens carry the space before a word.
            return context.rstrip(), context + request.text
        whole = self._chat(request.messages[: request.turn + 1], open_reply=False)
        opened = self._chat(request.messages[: request.turn], open_reply=True)
        context = os.path.commonprefix([opened, whole])  # noqa: RUF071 (these are not paths)
        if request.messages[request.turn].content.strip()[-20:] not in whole[len(context) :]:
            raise UserError("the chat template does not end with the assistant's message")
        return context.rstrip(" "), whole

    def _join(
        self, context: str | None, whole: str, known: dict[str, Tokens]
    ) -> tuple[Tokens, int]:
        """All the tokens, and the index of the first one to score."""
        tokens = known[whole] if whole else np.zeros(0, np.int32)
        if context is None:
            return self._after_start(tokens), 1
        if not context:
            return (tokens if self._start in tokens[:1] else self._after_start(tokens)), 1
        before = self._without_end(known[context], context)
        after = self._without_end(tokens, whole)[len(before) :]
        if not len(before):
            return self._after_start(after), 1
        return np.concatenate([before, after]), len(before)

    def _encode_all(self, texts: list[str], *, special: bool) -> dict[str, Tokens]:
        known = {}
        distinct = list(dict.fromkeys(texts))
        for add in (True, False):
            group = [t for t in distinct if add == (special and not self._has_start(t))]
            for start in range(0, len(group), _TEXTS_AT_ONCE):
                batch = group[start : start + _TEXTS_AT_ONCE]
                encoded = self.tokenizer(
                    batch, add_special_tokens=add, return_attention_mask=False, verbose=False
                )
                for text, ids in zip(batch, encoded["input_ids"], strict=True):
                    known[text] = np.array(ids, dtype=np.int32)
        return known

    def text(self, prompt: Prompt) -> str:
        return prompt if isinstance(prompt, str) else self._chat(prompt, open_reply=True)

    def _chat(self, messages: Sequence[Message], *, open_reply: bool) -> str:
        if not self.tokenizer.chat_template:
            raise UserError(
                "this task needs a chat template, and the tokenizer has none",
                "set model.tokenizer to one that has, or use a plain prompt",
            )
        turns = [message._asdict() for message in messages]
        try:
            text = self.tokenizer.apply_chat_template(
                turns, tokenize=False, add_generation_prompt=open_reply
            )
        except jinja2.TemplateError as error:
            raise UserError(f"the chat template refuses the messages: {error}") from None
        return str(text)

    @cached_property
    def _start(self) -> int | None:
        ids = (self.tokenizer.bos_token_id, self.tokenizer.eos_token_id)
        return next((int(token) for token in ids if token is not None), None)

    @cached_property
    def _start_text(self) -> str:
        return "" if self._start is None else str(self.tokenizer.decode(self._start))

    def _has_start(self, text: str) -> bool:
        return bool(self._start_text) and text.startswith(self._start_text)

    def _after_start(self, tokens: Tokens) -> Tokens:
        if self._start is None:
            raise UserError(
                "the tokenizer has no BOS or EOS token to put before a text's first token",
                "set model.tokenizer to one that has either",
            )
        return np.concatenate([np.array([self._start], np.int32), tokens])

    def _without_end(self, tokens: Tokens, text: str) -> Tokens:
        """Some tokenizers close every text with EOS, but a prompt is to be continued."""
        added = len(tokens) and tokens[-1] == self._end and not text.endswith(self._end_text)
        return tokens[:-1] if added else tokens

    @cached_property
    def _end(self) -> int | None:
        """EOS, if the tokenizer adds it."""
        end = self.tokenizer.eos_token_id
        with_special, without = (
            self.tokenizer.encode("0", add_special_tokens=s) for s in (True, False)
        )
        return int(end) if with_special[-1:] == [end] and without[-1:] != [end] else None

    @cached_property
    def _end_text(self) -> str:
        return str(self.tokenizer.eos_token)
