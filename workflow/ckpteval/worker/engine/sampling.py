"""Chooses the next token and detects the end of a generation. All decoding paths share this."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ckpteval.core.errors import UserError
from ckpteval.tasks.requests import Decoding, Generated
from ckpteval.worker.engine.model import widened


class Sampled(NamedTuple):
    tokens: list[int]
    logprobs: list[float]


class Sampler:
    """Collects the generations for a list of prompts. A row's text never depends on its batch."""

    def __init__(self, tokenizer: Any, decoding: Decoding, end_tokens: Collection[int]) -> None:
        self.decoding = decoding
        self.finished: dict[int, Sampled] = {}
        self._tokenizer = tokenizer
        self._end_tokens = {*end_tokens, tokenizer.eos_token_id}
        self._drafts: dict[int, Sampled] = {}
        self._generators: dict[int, np.random.Generator] = {}
        self._lookback = 2 + max((len(stop.encode()) for stop in decoding.stop), default=0)

    def begin(self, rows: Sequence[int]) -> None:
        self._drafts = {row: Sampled([], []) for row in rows}
        if self.decoding.temperature:
            self._generators = {r: np.random.default_rng(self.decoding.seed_for(r)) for r in rows}

    def extend(self, rows: Sequence[int], logits: torch.Tensor) -> torch.Tensor:
        """Choose tokens from `logits`, (rows, vocabulary), and append them to unfinished rows."""
        logits = widened(logits)
        chosen = self._sample(rows, logits) if self.decoding.temperature else _likeliest(logits)
        logprobs = logits.gather(1, chosen[:, None])[:, 0] - logits.logsumexp(1)
        # One transfer for the whole batch: the only wait for the device in a step.
        tokens, values = torch.stack([chosen.double(), logprobs.double()]).tolist()
        for row, token, logprob in zip(rows, tokens, values, strict=True):
            if row not in self.finished:
                require_finite(logprob)
                draft = self._drafts[row]
                draft.tokens.append(int(token))
                draft.logprobs.append(logprob)
                if self._is_finished(draft.tokens):
                    self.finished[row] = draft
        return chosen

    def generated(self, row: int, *, truncated: bool) -> Generated:
        return self.generated_from(self.finished[row].tokens, truncated=truncated)

    def generated_from(self, tokens: list[int], *, truncated: bool) -> Generated:
        if self._has_stop(tokens):
            ended_by = "stop"
        else:
            ended_by = "end_token" if tokens[-1] in self._end_tokens else "length"
        return Generated(self._text(tokens), truncated, ended_by)

    def _text(self, tokens: list[int]) -> str:
        if tokens[-1] in self._end_tokens and not self.decoding.as_harness:
            tokens = tokens[:-1]  # `skip_special_tokens` misses end tokens that are not special
        text = text_of_tokens(self._tokenizer, tokens, self.decoding)
        text, end = text[: self.decoding.stop_in(text)], self._tokenizer.eos_token
        return text.partition(end)[0] if end else text

    def _is_finished(self, tokens: list[int]) -> bool:
        if tokens[-1] in self._end_tokens or len(tokens) == self.decoding.max_new_tokens:
            return True
        return self.ends_in_stop(tokens)

    def ends_in_stop(self, tokens: list[int]) -> bool:
        # Decoding only the tail is cheap but may garble its first character, so confirm a hit.
        tail = self._tokenizer.decode(tokens[-self._lookback :]) if self.decoding.stop else ""
        return any(stop in tail for stop in self.decoding.stop) and self._has_stop(tokens)

    def _has_stop(self, tokens: list[int]) -> bool:
        text = self._tokenizer.decode(tokens) if self.decoding.stop else ""
        return self.decoding.stop_in(text) is not None

    def _sample(self, rows: Sequence[int], logits: torch.Tensor) -> torch.Tensor:
        """Sample by inverting the cumulative distribution, with each row's own random generator."""
        decoding = self.decoding
        ranked = _descending(logits)
        shares = (ranked[:, : decoding.top_k] / decoding.temperature).softmax(1)
        if decoding.top_p < 1:
            shares = shares * (shares.cumsum(1) - shares < decoding.top_p)
        reached = shares.cumsum(1)
        drawn = torch.tensor([self._generators[row].random() for row in rows], dtype=logits.dtype)
        draws = drawn.to(logits.device, non_blocking=True)  # a blocking copy would stall the GPU
        places = (reached < draws[:, None] * reached[:, -1:]).sum(1, keepdim=True)
        return _token_at(places, ranked, logits)


def text_of_tokens(tokenizer: Any, tokens: list[int], decoding: Decoding) -> str:
    """Decode an output without its special tokens, but for those that end the thinking."""
    if not decoding.thinking:
        return str(tokenizer.decode(tokens, skip_special_tokens=True))
    special = (t for t in set(tokens) if not tokenizer.decode([t], skip_special_tokens=True))
    dropped = {t for t in special if tokenizer.decode([t]).strip() not in decoding.thinking}
    return str(tokenizer.decode([t for t in tokens if t not in dropped]))


def _descending(logits: torch.Tensor) -> torch.Tensor:
    if logits.device.type == "cpu":  # NumPy's is vectorised, and many times as fast
        return torch.from_numpy(-np.sort(-logits.numpy(), axis=1))
    return logits.sort(dim=1, descending=True).values


def _token_at(places: torch.Tensor, ranked: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
    """Find the token at each row's place in `ranked`. Tokens that tie are in order of their ids."""
    values = ranked.gather(1, places)
    ties_before = places - torch.searchsorted(-ranked, -values)
    seen = (logits == values).cumsum(1, dtype=torch.int32)
    found = torch.searchsorted(seen, ties_before.int(), right=True)
    return found[:, 0].clamp(max=logits.shape[1] - 1)  # NaN equals nothing, and is reported later


def _likeliest(logits: torch.Tensor) -> torch.Tensor:
    if logits.device.type == "cpu":  # NumPy's is vectorised, and ten times as fast
        return torch.from_numpy(logits.numpy().argmax(1))
    return logits.argmax(1)


def require_finite(logprobs: Any) -> None:
    if not np.isfinite(logprobs).all():
        raise UserError(
            f"the model's scores are {'NaN' if np.isnan(logprobs).any() else 'infinite'}",
            "training may have diverged; or, in half precision, try `model.dtype: float32`",
        )
