"""Scores and generates with a causal model, by the fastest path that passes the self-check."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, TypeVar

import numpy as np

from ckpteval.core.errors import UserError
from ckpteval.tasks.requests import Decoding, Generated, Likelihood, Prompt, Request
from ckpteval.worker.devices import is_gpu_fault
from ckpteval.worker.engine import decoding as tree_decoding
from ckpteval.worker.engine import plain, tree
from ckpteval.worker.engine.attention import Unsupported, require_pure_attention
from ckpteval.worker.engine.budget import Budget, OutOfMemory
from ckpteval.worker.engine.head import Head
from ckpteval.worker.engine.kernels import tuned
from ckpteval.worker.engine.model import LanguageModel, inference, window_of
from ckpteval.worker.engine.prefix_tree import PrefixTree
from ckpteval.worker.engine.sampling import Sampler, require_finite
from ckpteval.worker.engine.scores import TokenScores
from ckpteval.worker.engine.selfcheck import TOKENS_COMPARED, ScoredSpan, ScoredSpans, SelfCheck
from ckpteval.worker.engine.spans import Span, Tokens
from ckpteval.worker.engine.tokenization import Encoded, Encoder

T = TypeVar("T")

log = logging.getLogger(__name__)

_TOKENS_DECODED_AGAIN = 6
_BATCH_TOKENS_AGAIN = 128  # small, so that the self-check crosses a batch boundary
_WORTH_A_TREE = 1.02  # use a tree if padded rows would have this many times its tokens
_ENOUGH_NEIGHBOURS = 8  # sequences; a leak between them is no likelier to show among more


@dataclass
class Trust:
    """The (path, task) pairs that passed or failed the self-check, each with its verdict."""

    matched: dict[tuple[str, str], str] = field(default_factory=dict)
    refused: dict[tuple[str, str], str] = field(default_factory=dict)
    sizes_matched: set[tuple[tuple[str, str], int, int]] = field(default_factory=set)
    """For each match: its pair, its longest sequence, and how many sequences ran together."""

    def covers(self, pair: tuple[str, str], length: int, count: int) -> bool:
        """A long task comes in pieces, and a match speaks for every piece that is no larger."""
        count = min(count, _ENOUGH_NEIGHBOURS)
        return any(p == pair and n >= length and c >= count for p, n, c in self.sizes_matched)


@dataclass(frozen=True)
class LanguageEngine:
    model: LanguageModel
    encoder: Encoder
    budget: Budget
    trust: Trust | None
    """None turns the fast paths off."""
    progress: plain.Progress = lambda share: None
    task: Callable[[], str] = lambda: ""
    """Names the task under way. Each task gets its own self-check."""

    @inference()
    def score(self, requests: Sequence[Request], max_length: int | None) -> list[Likelihood]:
        encoded = self.encoder.requests(requests, self._window(max_length))
        self.model.require_known(encoded.highest_token)
        return self.likelihoods(encoded)

    def likelihoods(self, encoded: Encoded) -> list[Likelihood]:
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

    @inference()
    def generate(
        self, prompts: Sequence[Prompt], decoding: Decoding, max_length: int | None
    ) -> list[Generated]:
        room = room_for_prompts(self._window(max_length), decoding)
        self.encoder.require_open_thinking(prompts, decoding.thinking)
        whole = self.encoder.prompts(prompts)
        fitted = [tokens[-room:] for tokens in whole]
        self.model.require_known(max(int(tokens.max()) for tokens in fitted))
        sampler = self._generate_fast(fitted, decoding) or self._generate_with(
            plain.generate, fitted, decoding, self.budget, self.progress
        )
        return [sampler.generated(row, truncated=len(t) > room) for row, t in enumerate(whole)]

    def batch_size(
        self, prompts: Sequence[Prompt], decoding: Decoding, max_length: int | None
    ) -> int:
        longest = max(map(len, self.encoder.prompts(prompts))) + decoding.max_new_tokens
        return self.budget.rows(self.model, min(longest, self._window(max_length)))

    @cached_property
    def _head(self) -> Head:
        return self.budget.attempt(Head, self.model)

    def _window(self, max_length: int | None) -> int:
        return window_of(self.model.config, self.encoder.tokenizer, max_length)

    def _run_checked(
        self,
        path: str,
        count: int,
        run: Callable[[], tuple[T, ScoredSpans]],
        rerun: Callable[[list[Span], Budget], ScoredSpans],
    ) -> T | None:
        """Run a fast path on `count` sequences, and check it if need be. None if it fails.

        `run` returns the answer and some scored spans to check. `rerun` scores other spans in the
        same way, for when the self-check needs shorter ones or a higher precision.
        """
        pair = path, self.task()
        if self.trust is None or pair in self.trust.refused:
            return None

        def run_for_check(spans: list[Span]) -> ScoredSpans:
            with tuned(self.model):
                return rerun(spans, Budget(_BATCH_TOKENS_AGAIN, self.model.device))

        try:
            with tuned(self.model):
                answer, evidence = run()
            length = max(len(span.tokens) for span, _ in evidence)
            if not self.trust.covers(pair, length, count):
                difference = SelfCheck(self.model, run_for_check).difference(evidence)
                verdict = f"{path} matched a plain forward pass within {difference:.1e} nats"
                self.trust.matched[pair] = verdict
                self.trust.sizes_matched.add((pair, length, count))
                log.info("%s", verdict)
        except Exception as error:  # an unforeseen architecture can fail in any way
            if isinstance(error, UserError) or is_gpu_fault(error):
                raise
            reason = error if isinstance(error, Unsupported) else repr(error)
            verdict = f"not using {path} for this model: {reason}; taking a plainer path"
            self.trust.refused[pair] = verdict
            log.warning("%s", verdict)
            return None
        return answer

    def _score_fast(self, encoded: Encoded) -> TokenScores | None:
        if self.trust is None:
            return None
        spans = encoded.spans
        width = max(len(span.inputs) for span in spans)
        little_to_share = len(spans) * width <= _WORTH_A_TREE * len(encoded.trie)
        if little_to_share and width <= self.budget.tokens:
            with suppress(OutOfMemory):  # a tree can split a long row across passes
                run = partial(self._score_rows, spans)
                if scores := self._run_checked("whole rows", len(spans), run, self._rows_again):
                    return scores
        run = partial(self._score_tree, encoded)
        return self._run_checked("prefix trees", len(spans), run, self._tree_again)

    def _score_rows(self, spans: list[Span]) -> tuple[TokenScores, ScoredSpans]:
        """Score padded rows. The model uses its own attention, so checking one span is enough."""
        scores = plain.score(self.model, spans, self.budget, self.progress, self._head)
        earliest = min(reversed(range(len(spans))), key=lambda i: spans[i].context)
        return scores, [_first_tokens(spans, scores, earliest)]

    def _rows_again(self, spans: list[Span], budget: Budget) -> ScoredSpans:
        return _with_scores(spans, plain.score(self.model, spans, budget, _unreported, self._head))

    def _score_tree(self, encoded: Encoded) -> tuple[TokenScores, ScoredSpans]:
        spans, trie = encoded.spans, encoded.trie
        # The longest span reveals a wrong sliding window, and the last a mask that leaks.
        longest = max(reversed(trie.order), key=lambda index: len(spans[index].tokens))
        require_pure_attention(self.model, len(spans[longest].inputs))
        scores = tree.score(self.model, self._head, spans, trie, self.budget, self.progress)
        evidence: ScoredSpans = [(spans[longest], scores.logprobs[scores.of(longest)].tolist())]
        if (last := trie.order[-1]) != longest:
            evidence.append(_first_tokens(spans, scores, last))
        return scores, evidence

    def _tree_again(self, spans: list[Span], budget: Budget) -> ScoredSpans:
        trie = PrefixTree.of(spans)
        scores = tree.score(self.model, self._head, spans, trie, budget, _unreported)
        return _with_scores(spans, scores)

    def _generate_fast(self, prompts: list[Tokens], decoding: Decoding) -> Sampler | None:
        longest = max(map(len, prompts)) + decoding.max_new_tokens

        def cached(*arguments: Any) -> None:
            require_pure_attention(self.model, longest)
            tree_decoding.generate(*arguments, head=self._head)

        def padded(*arguments: Any) -> None:
            is_stateful = getattr(self.model.module, "_is_stateful", False)
            if is_stateful or self.model.depends_on_neighbours(longest):
                raise Unsupported("padding would reach its state")
            plain.generate(*arguments, padded=True)

        def run(generate: Callable[..., None]) -> tuple[Sampler, ScoredSpans]:
            sampler = self._generate_with(generate, prompts, decoding, self.budget, self.progress)
            most_padded = min(range(len(prompts)), key=lambda row: len(prompts[row]))
            rows = {_longest(prompts, sampler), most_padded}
            return sampler, [_generated_span(prompts, sampler, row) for row in rows]

        def rerun(generate: Callable[..., None], spans: list[Span], budget: Budget) -> ScoredSpans:
            steps = min(_TOKENS_DECODED_AGAIN, decoding.max_new_tokens)
            shorter = [span.tokens[: max(1, len(span.tokens) - steps)] for span in spans]
            sampler = self._generate_with(generate, shorter, Decoding(steps), budget, _unreported)
            return [_generated_span(shorter, sampler, row) for row in range(len(spans))]

        count = len(set(map(len, prompts)))  # prompts of one length would hide a fault in padding
        for path, how in {"cached decoding": cached, "padded decoding": padded}.items():
            if sampler := self._run_checked(path, count, partial(run, how), partial(rerun, how)):
                return sampler
        return None

    def _generate_with(
        self,
        generate: Callable[..., None],
        prompts: list[Tokens],
        decoding: Decoding,
        budget: Budget,
        progress: plain.Progress,
    ) -> Sampler:
        sampler = Sampler(self.encoder.tokenizer, decoding, self.model.end_tokens)
        generate(self.model, prompts, sampler, budget, progress)
        return sampler


def room_for_prompts(window: int, decoding: Decoding) -> int:
    if window <= decoding.max_new_tokens:
        raise UserError(
            f"max_new_tokens is {decoding.max_new_tokens}, which leaves no room for a prompt "
            f"in the window of {window} tokens",
            "lower max_new_tokens",
        )
    return window - decoding.max_new_tokens


def _unreported(share: float) -> None:
    pass


def _with_scores(spans: list[Span], scores: TokenScores) -> ScoredSpans:
    return [(span, scores.logprobs[scores.of(i)].tolist()) for i, span in enumerate(spans)]


def _first_tokens(spans: list[Span], scores: TokenScores, index: int) -> ScoredSpan:
    """Cut a span after its first few scored tokens, and return it with their scores."""
    span = spans[index]
    scored = min(span.scored, TOKENS_COMPARED)
    claimed = scores.logprobs[scores.of(index)][:scored].tolist()
    return Span(span.tokens[: span.context + scored], scored), claimed


def _longest(prompts: list[Tokens], sampler: Sampler) -> int:
    return max(sampler.finished, key=lambda r: len(prompts[r]) + len(sampler.finished[r].tokens))


def _generated_span(prompts: list[Tokens], sampler: Sampler, row: int) -> ScoredSpan:
    tokens, logprobs = sampler.finished[row]
    return Span(np.append(prompts[row], tokens), len(tokens)), logprobs
