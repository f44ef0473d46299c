"""The engine as tasks see it. It picks the fastest path that has matched the plain one."""

import logging
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import TypeVar

import numpy as np
import torch

from ckpteval.core.errors import UserError
from ckpteval.tasks.requests import Decoding, Generated, Likelihood, Prompt, Request
from ckpteval.worker.engine import decoding as tree_decoding
from ckpteval.worker.engine import plain, tree
from ckpteval.worker.engine.attention import Unsupported, require_pure_attention
from ckpteval.worker.engine.budget import Budget, OutOfMemory
from ckpteval.worker.engine.encoding import Encoded, Encoder
from ckpteval.worker.engine.head import Head
from ckpteval.worker.engine.kernels import tuned
from ckpteval.worker.engine.model import LanguageModel, window_of
from ckpteval.worker.engine.spans import Span, Tokens, TokenScores
from ckpteval.worker.engine.writing import Writer, require_finite

T = TypeVar("T")
Claim = tuple[Span, Sequence[float]]
"""A span, with the log-probabilities that a fast path gave its scored tokens."""
Evidence = list[Claim]

log = logging.getLogger(__name__)

# The mean difference per token, in nats, that rounding can explain.
_TOLERANCE = {torch.float64: 1e-4, torch.float32: 5e-3, torch.float16: 0.05, torch.bfloat16: 0.15}
_TOKENS_COMPARED = 48
_WORTH_A_TREE = 1.02  # tokens in padded rows, for each in a tree


@dataclass
class Trust:
    """What a job has found out about the fast paths of one architecture."""

    matched: set[Hashable] = field(default_factory=set)
    refused: set[Hashable] = field(default_factory=set)


@dataclass(frozen=True)
class LanguageEngine:
    model: LanguageModel
    encoder: Encoder
    budget: Budget
    trust: Trust | None
    """None rules out the fast paths."""
    progress: plain.Progress = lambda share: None

    @torch.inference_mode()
    def score(self, requests: Sequence[Request], max_length: int | None) -> list[Likelihood]:
        encoded = self.encoder.requests(requests, self._window(max_length))
        self.model.require_known(encoded.highest_token)
        scores = self._score_fast(encoded) or plain.score(
            self.model, encoded.spans, self.budget, self.progress
        )
        require_finite(scores.logprobs)
        likelihoods = []
        for index, truncated in enumerate(encoded.truncated):
            own = scores.of(encoded.bounds[index], encoded.bounds[index + 1])
            logprob, greedy = float(scores.logprobs[own].sum()), int(scores.greedy[own].sum())
            likelihoods.append(Likelihood(logprob, int(own.stop - own.start), greedy, truncated))
        return likelihoods

    @torch.inference_mode()
    def generate(
        self, prompts: Sequence[Prompt], decoding: Decoding, max_length: int | None
    ) -> list[Generated]:
        window = self._window(max_length)
        room = window - decoding.max_new_tokens
        if room < 1:
            raise UserError(
                f"max_new_tokens is {decoding.max_new_tokens}, which leaves no room for a prompt "
                f"in the window of {window} tokens",
                "lower max_new_tokens",
            )
        whole = self.encoder.prompts(prompts)
        fitted = [tokens[-room:] for tokens in whole]
        self.model.require_known(max(int(tokens.max()) for tokens in fitted))
        inputs = id(whole), decoding, room
        writer = (
            self._if_trusted(
                "cached decoding", inputs, partial(self._generate_tree, fitted, decoding)
            )
            or self._if_trusted(
                "padded decoding", inputs, partial(self._generate_padded, fitted, decoding)
            )
            or self._write(plain.generate, fitted, decoding)
        )
        return [Generated(writer.text(row), len(tokens) > room) for row, tokens in enumerate(whole)]

    @cached_property
    def _head(self) -> Head:
        return self.budget.attempt(Head, self.model)

    def _window(self, max_length: int | None) -> int:
        return window_of(self.model.config, self.encoder.tokenizer, max_length)

    def _if_trusted(
        self, path: str, inputs: Hashable, run: Callable[[], tuple[T, Evidence]]
    ) -> T | None:
        """A fast path's answer, if on these very inputs it has matched the plain path."""
        if self.trust is None or (path, inputs) in self.trust.refused:
            return None
        try:
            with tuned(self.model):
                answer, evidence = run()
            if (path, inputs) not in self.trust.matched:
                difference = self._compare(evidence)
                log.info("%s matched a plain forward pass within %.1e nats", path, difference)
                self.trust.matched.add((path, inputs))
        except UserError:
            raise
        except Exception as error:  # an unforeseen architecture can fail in any way
            reason = error if isinstance(error, Unsupported) else repr(error)
            log.warning("not using %s for this model: %s; taking a plainer path", path, reason)
            self.trust.refused.add((path, inputs))
            return None
        return answer

    def _compare(self, evidence: Evidence) -> float:
        worst = 0.0
        for span, claimed in evidence:
            last = Span(span.tokens, min(span.scored, _TOKENS_COMPARED))
            expected = plain.score(self.model, [last], self.budget, lambda share: None).logprobs
            require_finite(expected)
            difference = float(np.abs(expected - claimed[-last.scored :]).mean())
            if not difference <= _TOLERANCE[self.model.dtype]:
                raise Unsupported(f"it differs from a plain forward pass by {difference:.2g} nats")
            worst = max(worst, difference)
        return worst

    def _score_fast(self, encoded: Encoded) -> TokenScores | None:
        if self.trust is None:
            return None
        spans, inputs = encoded.spans, id(encoded)
        width = max(len(span.inputs) for span in spans)
        little_to_share = len(spans) * width <= _WORTH_A_TREE * len(encoded.forest)
        if little_to_share and width <= self.budget.tokens:
            with suppress(OutOfMemory):  # a tree can divide a row
                if scores := self._if_trusted(
                    "whole rows", inputs, partial(self._score_rows, spans)
                ):
                    return scores
        return self._if_trusted("prefix trees", inputs, partial(self._score_tree, encoded))

    def _score_rows(self, spans: list[Span]) -> tuple[TokenScores, Evidence]:
        """The model attends by itself, so a short span shows as much as a long one."""
        scores = plain.score(self.model, spans, self.budget, self.progress, self._head)
        earliest = min(reversed(range(len(spans))), key=lambda i: spans[i].context)
        return scores, [_opening(spans, scores, earliest)]

    def _score_tree(self, encoded: Encoded) -> tuple[TokenScores, Evidence]:
        spans, forest = encoded.spans, encoded.forest
        # The longest shows a window's effect, and the last has the most strangers before it.
        longest = max(reversed(forest.order), key=lambda index: len(spans[index].tokens))
        require_pure_attention(self.model, len(spans[longest].inputs))
        scores = tree.score(self.model, self._head, spans, forest, self.budget, self.progress)
        evidence: Evidence = [(spans[longest], scores.logprobs[scores.of(longest)].tolist())]
        if (last := forest.order[-1]) != longest:
            evidence.append(_opening(spans, scores, last))
        return scores, evidence

    def _generate_tree(self, prompts: list[Tokens], decoding: Decoding) -> tuple[Writer, Evidence]:
        require_pure_attention(self.model, max(map(len, prompts)) + decoding.max_new_tokens)
        writer = self._write(partial(tree_decoding.generate, head=self._head), prompts, decoding)
        # Padding is hidden from the model here, so one row shows as much as two.
        return writer, [_written(prompts, writer, _longest(prompts, writer))]

    def _generate_padded(
        self, prompts: list[Tokens], decoding: Decoding
    ) -> tuple[Writer, Evidence]:
        longest = max(map(len, prompts)) + decoding.max_new_tokens
        if getattr(self.model.module, "_is_stateful", False) or self.model.depends_on_neighbours(
            longest
        ):
            raise Unsupported("padding would reach its state")
        writer = self._write(partial(plain.generate, padded=True), prompts, decoding)
        most_padded = min(range(len(prompts)), key=lambda row: len(prompts[row]))
        rows = {_longest(prompts, writer), most_padded}
        return writer, [_written(prompts, writer, row) for row in rows]

    def _write(
        self, generate: Callable[..., None], prompts: list[Tokens], decoding: Decoding
    ) -> Writer:
        writer = Writer(self.encoder.tokenizer, decoding, self.model.end_tokens)
        generate(self.model, prompts, writer, self.budget, self.progress)
        return writer


def _opening(spans: list[Span], scores: TokenScores, index: int) -> Claim:
    """That span as far as its first few scored tokens."""
    span = spans[index]
    scored = min(span.scored, _TOKENS_COMPARED)
    claimed = scores.logprobs[scores.of(index)][:scored].tolist()
    return Span(span.tokens[: span.context + scored], scored), claimed


def _longest(prompts: list[Tokens], writer: Writer) -> int:
    return max(writer.finished, key=lambda r: len(prompts[r]) + len(writer.finished[r].tokens))


def _written(prompts: list[Tokens], writer: Writer, row: int) -> Claim:
    tokens, logprobs = writer.finished[row]
    return Span(np.append(prompts[row], tokens), len(tokens)), logprobs
