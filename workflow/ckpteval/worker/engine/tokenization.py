"""Turns requests into tokens. Checkpoints with the same tokenizer share the result.

The rules are lm-evaluation-harness's, except for the differences that docs/tasks.md lists.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ckpteval.core.errors import UserError
from ckpteval.tasks.requests import Chat, Continuation, Document, Prompt, Reply, Request
from ckpteval.worker.engine.chat import ChatTemplate
from ckpteval.worker.engine.prefix_tree import PrefixTree, shared_length
from ckpteval.worker.engine.spans import Span, Tokens, windows

_TEXTS_AT_ONCE = 512


@dataclass(frozen=True)
class Encoded:
    spans: list[Span]
    bounds: list[int]
    """Request i has the spans from bounds[i] up to bounds[i + 1]."""
    truncated: list[bool]

    @cached_property
    def trie(self) -> PrefixTree:
        return PrefixTree.of(self.spans)

    @cached_property
    def highest_token(self) -> int:
        return max(int(span.tokens.max()) for span in self.spans)


class Pair(NamedTuple):
    """A request's text: the context, which is not scored, and the context plus the answer."""

    context: str | None
    """None for a document, all of which is scored."""
    whole: str
    special: bool
    """Whether the tokenizer is to add its special tokens. A chat template writes its own."""


class Encoder:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self._chat = ChatTemplate(tokenizer)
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
            pairs = [Pair(None, self.text(each), _gets_special(each)) for each in prompts]
            known = self._encode_pairs(pairs)
            opened = (self._without_end(known[p.special][p.whole], p.whole) for p in pairs)
            self._prompts[key] = [t if len(t) else self._after_start(t) for t in opened]
        return self._prompts[key]

    def require_open_thinking(self, prompts: Sequence[Prompt], thinking: str) -> None:
        """If the template has ended the thinking, every answer would count as unfinished."""
        is_chat = thinking.strip() and prompts and not isinstance(prompts[0], str)
        if is_chat and self.text(prompts[0]).rstrip().endswith(thinking.strip()):
            raise UserError(
                f"the chat template ends the prompt with {thinking}, so the model will not think",
                "leave `thinking` out, or turn it on in `chat_options`, often as enable_thinking",
            )

    def text(self, prompt: Prompt) -> str:
        return prompt if isinstance(prompt, str) else self._chat.prompt(prompt)

    def tokens(self, requests: Sequence[Request]) -> Iterator[tuple[Tokens, int]]:
        """Yield each request's tokens, and the index of the first one to score."""
        pairs = list(map(self.pair, requests))
        known = self._encode_pairs(pairs)
        for request, pair in zip(requests, pairs, strict=True):
            tokens, first = self._join(request, pair, known[pair.special])
            if first >= len(tokens) and not isinstance(request, Document):
                raise UserError(
                    f"the tokenizer leaves no token to score at the end of {pair.whole[-80:]!r}",
                    "the answer merges with the prompt's last token; part them with a `delimiter`",
                )
            yield tokens, first

    def _encode_requests(self, requests: Sequence[Request], window: int) -> Encoded:
        spans, bounds, truncated = list[Span](), [0], []
        for request, (tokens, first) in zip(requests, self.tokens(requests), strict=True):
            spans += windows(tokens, first, window)
            bounds.append(len(spans))
            truncated.append(not isinstance(request, Document) and len(tokens) > window + 1)
        if not spans:
            raise UserError("the tokenizer makes no tokens of this task's text")
        return Encoded(spans, bounds, truncated)

    def pair(self, request: Request) -> Pair:
        if isinstance(request, Document):
            return Pair(None, request.text, special=True)
        if isinstance(request, Reply):
            context, whole = self._chat.reply(*request)
            return Pair(context.rstrip(" "), whole, special=False)
        prompt = self.text(request.prompt)
        # Trailing space goes with the answer, since tokens carry the space before a word.
        context = prompt.rstrip()
        special = bool(context) and _gets_special(request.prompt)
        return Pair(context, prompt + request.text, special)

    def _join(self, request: Request, pair: Pair, known: dict[str, Tokens]) -> tuple[Tokens, int]:
        """Find where the answer's tokens start, and add a start token where none precedes them."""
        context, whole, _ = pair
        as_harness = not isinstance(request, Reply) and request.as_harness
        tokens = known[whole] if whole else np.zeros(0, np.int32)
        if context is None and as_harness:
            return self._after_start(tokens), 1
        if context is None and (opening := shared_length(self._added, tokens)):
            return tokens, opening
        if not context:
            return (tokens if self._start in tokens[:1] else self._after_start(tokens)), 1
        before = self._without_end(known[context], context)
        tokens = self._without_end(tokens, whole)
        if not len(before):
            return self._after_start(tokens), 1
        if as_harness or shared_length(before, tokens) == len(before):
            return np.concatenate([before, tokens[len(before) :]]), len(before)
        # One token spans the end of the prompt and the start of the answer.
        if isinstance(request, Continuation) and (parted := self._parted(request, pair, tokens)):
            return parted
        first = shared_length(before, tokens)
        return (tokens, first) if first else (self._after_start(tokens), 1)

    def _parted(
        self, request: Continuation, pair: Pair, together: Tokens
    ) -> tuple[Tokens, int] | None:
        """Tokenize prompt and answer separately. Return None if that decodes to a different text.

        This way every choice follows the same prompt tokens, and none is charged for the prompt's
        end.
        """
        prompt = pair.whole[: len(pair.whole) - len(request.text)]
        before = self._without_end(self._encode(prompt, special=pair.special), prompt)
        if shared_length(before, together) == len(before) < len(together):
            return together, len(before)
        # SentencePiece puts a space before a text's first word, but not before a line's.
        for lead in ("", "\n"):
            after = self._encode(lead + request.text)[len(self._encode(lead)) :]
            tokens = np.concatenate([before, after])
            if self.tokenizer.decode(tokens.tolist()) == self.tokenizer.decode(together.tolist()):
                return tokens, len(before)
        return None

    def _encode(self, text: str, *, special: bool = False) -> Tokens:
        return self._encode_all([text], special=special)[text]

    def _encode_pairs(self, pairs: list[Pair]) -> dict[bool, dict[str, Tokens]]:
        """Tokenize all the pairs' texts. The result is indexed as [pair.special][text]."""
        return {
            special: self._encode_all(
                [t for p in pairs if p.special == special for t in (p.context or p.whole, p.whole)],
                special=special,
            )
            for special in (True, False)
        }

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

    @cached_property
    def _added(self) -> Tokens:
        """The tokens that the tokenizer adds to every text: usually BOS, or none."""
        return self._encode("", special=True)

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
        """Drop an EOS that the tokenizer appended, since the prompt is to be continued."""
        added = len(tokens) and tokens[-1] == self._end and not text.endswith(self._end_text)
        return tokens[:-1] if added else tokens

    @cached_property
    def _end(self) -> int | None:
        """The id of EOS if the tokenizer appends it to every text, else None."""
        end = self.tokenizer.eos_token_id
        with_special, without = (
            self.tokenizer.encode("0", add_special_tokens=s) for s in (True, False)
        )
        return int(end) if with_special[-1:] == [end] and without[-1:] != [end] else None

    @cached_property
    def _end_text(self) -> str:
        return str(self.tokenizer.eos_token)


def _gets_special(prompt: Prompt) -> bool:
    """The harness tokenises a rendered chat like any other text."""
    return isinstance(prompt, str) or (isinstance(prompt, Chat) and prompt.as_harness)


def word_tokenizer(words: Sequence[str], start: str, end: str, unknown: str = "<unk>") -> Any:
    """Build a transformers tokenizer that splits at spaces, with one token for each word."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    core = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, unknown))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token=start, eos_token=end)
