"""Ordinary forward passes: the reference for every fast path, and the fallback if none works."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from transformers import GenerationConfig

from ckpteval.worker.engine.budget import Budget
from ckpteval.worker.engine.head import Head
from ckpteval.worker.engine.model import LanguageModel, indices_on, widened
from ckpteval.worker.engine.sampling import Sampler
from ckpteval.worker.engine.scores import TokenScores
from ckpteval.worker.engine.spans import Span, Tokens

Progress = Callable[[float], None]

_ROWS_AT_ONCE = 256  # rows of logits per softmax, which makes two float32 copies


def score(
    model: LanguageModel,
    spans: Sequence[Span],
    budget: Budget,
    progress: Progress,
    head: Head | None = None,
) -> TokenScores:
    """Score the spans in batches of similar length. A causal model cannot see the right padding.

    With a `head` this is the "whole rows" fast path, which computes logits only where needed.
    """
    scores = TokenScores(spans)
    order = sorted(range(len(spans)), key=lambda i: -len(spans[i].tokens))

    def next_batch(start: int) -> int:
        width = len(spans[order[start]].inputs)
        batch = order[start : start + max(1, budget.tokens // width)]
        if model.depends_on_neighbours(width):
            batch = [i for i in batch if len(spans[i].inputs) == width]
        scored = _score_batch(model, [spans[i] for i in batch], width, head)
        scores.add(np.r_[tuple(scores.of(i) for i in batch)], scored)
        return start + len(batch)

    done, tokens = 0, np.cumsum([len(spans[i].tokens) for i in order])
    while done < len(spans):
        done = budget.attempt(next_batch, done)
        progress(float(tokens[done - 1] / tokens[-1]))
    return scores.collected()


def _score_batch(
    model: LanguageModel, spans: list[Span], width: int, head: Head | None
) -> torch.Tensor:
    """Return (2, scored tokens): their log-probabilities, and 1 where a token is the argmax."""
    ids = np.zeros((len(spans), width), np.int64)
    for row, span in enumerate(spans):
        ids[row, : len(span.inputs)] = span.inputs
    rows = np.repeat(np.arange(len(spans)), [span.scored for span in spans])
    # Columns count from the end, since `logits_to_keep` drops the first ones.
    columns = np.concatenate([np.arange(-s.scored, 0) + len(s.inputs) - width for s in spans])
    targets = np.concatenate([span.targets for span in spans]).astype(np.int64)
    if head:
        hidden = head.body(model.tensor((rows + 1) * width + columns), input_ids=model.tensor(ids))
        return head.score(hidden, np.arange(len(rows)), targets)
    options = {"logits_to_keep": -int(columns.min()), "use_cache": False}
    accepted = {name: value for name, value in options.items() if model.accepts(name)}
    all_logits = model.module(input_ids=model.tensor(ids), **accepted).logits
    places = indices_on(all_logits.device, np.stack([rows, columns, targets]))
    scored = []
    for row, column, wanted in torch.split(places, _ROWS_AT_ONCE, 1):
        logits = widened(all_logits[row, column])
        logprobs = logits.log_softmax(1).gather(1, wanted[:, None])[:, 0]
        scored.append(torch.stack([logprobs, (logits.argmax(1) == wanted).to(logprobs.dtype)]))
    return torch.cat(scored, 1)


def generate(
    model: LanguageModel,
    prompts: Sequence[Tokens],
    sampler: Sampler,
    budget: Budget,
    progress: Progress,
    *,
    padded: bool = False,
) -> None:
    """Use the model's `generate` on prompts of equal length, or of any length if `padded`."""
    order = sorted(range(len(prompts)), key=lambda row: -len(prompts[row]))

    def next_batch() -> None:
        waiting = [row for row in order if row not in sampler.finished]
        width = len(prompts[waiting[0]])
        fitting = budget.rows(model, width + sampler.decoding.max_new_tokens)
        most = max(1, min(fitting, 8 * budget.tokens // width))
        rows = [row for row in waiting[:most] if padded or len(prompts[row]) == width]
        _generate_batch(model, [prompts[row] for row in rows], rows, sampler)

    while len(sampler.finished) < len(prompts):
        budget.attempt(next_batch)
        progress(len(sampler.finished) / len(prompts))


def _generate_batch(
    model: LanguageModel, prompts: list[Tokens], rows: list[int], sampler: Sampler
) -> None:
    ids, seen = np.zeros((2, len(prompts), len(prompts[0])), np.int64)
    pads_right = model.module.config.is_encoder_decoder
    for row, prompt in enumerate(prompts):
        own = slice(len(prompt)) if pads_right else slice(-len(prompt), None)
        ids[row, own], seen[row, own] = prompt, 1

    def choose(_: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        chosen = sampler.extend(rows, logits)
        return torch.full_like(logits, -torch.inf).scatter_(1, chosen[:, None], 0.0)

    def finished(ids: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        return torch.full((len(rows),), all(r in sampler.finished for r in rows), device=ids.device)

    sampler.begin(rows)
    # Swap out the saved generation config, or its repetition penalty would still apply.
    saved = model.module.generation_config
    # In transformers 5.0, Mamba's cache is wrong after a prompt that is shorter than its kernel.
    cached = len(prompts[0]) >= getattr(model.config, "conv_kernel", 0)
    model.module.generation_config = GenerationConfig(
        pad_token_id=0, use_cache=cached, **_starts(model)
    )
    try:
        model.module.generate(
            input_ids=model.tensor(ids),
            attention_mask=model.tensor(seen),
            max_new_tokens=sampler.decoding.max_new_tokens,
            do_sample=False,
            logits_processor=[choose],
            stopping_criteria=[finished],
        )
    finally:
        model.module.generation_config = saved


def _starts(model: LanguageModel) -> dict[str, Any]:
    """The start tokens of an encoder-decoder model's decoder. Empty for other models."""
    names = ("decoder_start_token_id", "bos_token_id", "forced_bos_token_id")
    saved = model.module.generation_config
    return {name: getattr(saved, name) for name in names if model.module.config.is_encoder_decoder}
