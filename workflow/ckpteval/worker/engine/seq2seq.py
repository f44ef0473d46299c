"""The engine for encoder-decoder models such as T5. A prompt is encoded once for all choices."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ckpteval.core.errors import Unsuited, UserError
from ckpteval.tasks.requests import Continuation, Decoding, Generated, Likelihood, Prompt, Request
from ckpteval.worker.engine import plain
from ckpteval.worker.engine.batches import in_batches, mask_for, padded
from ckpteval.worker.engine.budget import Budget
from ckpteval.worker.engine.model import LanguageModel, inference, widened, window_of
from ckpteval.worker.engine.sampling import Sampler, require_finite
from ckpteval.worker.engine.tokenization import Encoder


@dataclass(frozen=True)
class Seq2SeqEngine:
    model: LanguageModel
    encoder: Encoder
    budget: Budget
    progress: plain.Progress

    @inference()
    def score(self, requests: Sequence[Request], max_length: int | None) -> list[Likelihood]:
        window = window_of(self.model.config, self.encoder.tokenizer, max_length)
        contexts, texts = zip(*map(self._pair, requests), strict=True)
        answers = self._tokens(texts, special=False)
        if not all(answers):
            raise UserError(f"the tokenizer makes no tokens of {texts[answers.index([])]!r}")
        asked = defaultdict(list)
        for index, context in enumerate(contexts):
            asked[context].append(index)
        prompts, groups = self._tokens(list(asked), special=True), list(asked.values())

        found: dict[int, Likelihood] = {}

        def run(batch: list[int]) -> list[int]:
            owners = [place for place, i in enumerate(batch) for _ in groups[i]]
            indices = [index for i in batch for index in groups[i]]
            targets = [answers[index][-window:] for index in indices]
            scores = self._score_batch([prompts[i][-window:] for i in batch], owners, targets)
            for place, index, (logprob, greedy) in zip(owners, indices, scores, strict=True):
                length = len(answers[index])
                cut = max(len(prompts[batch[place]]), length) > window
                found[index] = Likelihood(logprob, min(length, window), int(greedy), cut)
            return batch

        sizes = [
            min(window, len(prompt)) + len(group) * max(len(answers[i]) for i in group)
            for prompt, group in zip(prompts, groups, strict=True)
        ]
        in_batches(sizes, run, self.budget, self.progress)
        return [found[index] for index in range(len(requests))]

    @inference()
    def generate(
        self, prompts: Sequence[Prompt], decoding: Decoding, max_length: int | None
    ) -> list[Generated]:
        window = window_of(self.model.config, self.encoder.tokenizer, max_length)
        whole = self._tokens([self.encoder.text(prompt) for prompt in prompts], special=True)
        fitted = [np.array(tokens[-window:], np.int32) for tokens in whole]
        sampler = Sampler(self.encoder.tokenizer, decoding, self.model.end_tokens)
        plain.generate(self.model, fitted, sampler, self.budget, self.progress, padded=True)
        return [sampler.generated(row, truncated=len(t) > window) for row, t in enumerate(whole)]

    def batch_size(
        self, prompts: Sequence[Prompt], decoding: Decoding, max_length: int | None
    ) -> int:
        return self.budget.rows(self.model, decoding.max_new_tokens)

    def _pair(self, request: Request) -> tuple[str, str]:
        if not isinstance(request, Continuation):
            name = type(self.model.module).__name__
            raise Unsuited("a causal language model", f"{name}, which needs a prompt and a target")
        whole = self.encoder.text(request.prompt)
        context = whole.rstrip()
        return context, whole[len(context) :] + request.text

    def _tokens(self, texts: Sequence[str], *, special: bool) -> list[list[int]]:
        encoded = self.encoder.tokenizer(list(texts), add_special_tokens=special, verbose=False)
        self.model.require_known(max(max(ids, default=0) for ids in encoded["input_ids"]))
        return list(encoded["input_ids"])

    def _score_batch(
        self, prompts: list[list[int]], owners: list[int], targets: list[list[int]]
    ) -> Any:
        """Return (log-likelihood, argmax count) of each targets[i] after prompts[owners[i]]."""
        module, device = self.model.module, self.model.device
        seen = mask_for(prompts, device)
        encoded = module.get_encoder()(input_ids=padded(prompts, 0, device), attention_mask=seen)
        encoded.last_hidden_state = encoded.last_hidden_state[owners]
        labels, real = padded(targets, 0, device), mask_for(targets, device)
        output = module(
            encoder_outputs=encoded, attention_mask=seen[owners], labels=labels, use_cache=False
        )
        logits = widened(output.logits).to(device)
        logprobs = logits.gather(2, labels[..., None])[..., 0] - logits.logsumexp(2)
        totals = logprobs.double().where(real > 0, 0).sum(1)
        greedy = ((logits.argmax(2) == labels) * real).sum(1)
        scores = torch.stack([totals, greedy.double()], 1).cpu()
        require_finite(scores.numpy())
        return scores.tolist()
