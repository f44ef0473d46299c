"""Tiny models under the engine, and what one unbatched forward pass per sequence gives."""

import dataclasses
import functools
import json
import random

import numpy as np
import pytest
import torch

from ckpteval.core.records import Metric
from ckpteval.tasks.requests import Continuation, Document
from ckpteval.worker.computation import Computation
from ckpteval.worker.engine.budget import Budget
from ckpteval.worker.engine.language import LanguageEngine, Trust
from ckpteval.worker.engine.model import LanguageModel
from ckpteval.worker.engine.tokenization import Encoder
from ckpteval.worker.evaluation import TaskRequests
from support import inprocess
from support.models import SENTENCES, tiny_model, tiny_tokenizer

WINDOW = 96
GROUPED = {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "short_factor": [1.0] * 4,
    "long_factor": [4.0] * 4,
    "original_max_position_embeddings": 16,
}
FAST = {
    "llama": {},
    "gpt2": {},
    "gpt_neox": {"intermediate_size": 48},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 16, "pad_token_id": 2},
    "qwen3": GROUPED,
    "mixtral": GROUPED | {"num_local_experts": 4},
    "mistral": GROUPED | {"sliding_window": 6},
    "gemma2": GROUPED
    | {"sliding_window": 6, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}
    | {"attn_implementation": "eager"},
    "gemma3_text": GROUPED
    | {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]},
    "cohere": GROUPED | {"logit_scale": 0.5},
    "granite": GROUPED | {"logits_scaling": 3.0},
}
FALLING_BACK = {
    "bloom": {},
    "mpt": {"max_seq_len": WINDOW},
    "falcon": {"alibi": True},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 6, "num_layers": 2},
    "mamba": {"state_size": 4},
    "lfm2": GROUPED | {"layer_types": ["conv", "full_attention"]},
    "phi3": GROUPED
    | {
        "max_position_embeddings": WINDOW,
        "original_max_position_embeddings": 16,
        "rope_parameters": LONGROPE,
    },
}
TOKENIZER = tiny_tokenizer()

BATCH = [
    Continuation(SENTENCES[0] * 2 + a[:9].strip(), f" {b[:12]}")
    for a in SENTENCES
    for b in SENTENCES[:2]
]
PROMPTS = [SENTENCES[0] * 2 + sentence[: index + 3] for index, sentence in enumerate(SENTENCES)]


@functools.cache
def model_of(kind):
    return tiny_model(kind, **(FAST | FALLING_BACK)[kind])


def engine_for(model, tokens=1024, trust=True):
    language = LanguageModel(model)
    return LanguageEngine(
        language, Encoder(TOKENIZER), Budget(tokens, language.device), Trust() if trust else None
    )


@torch.no_grad()
def logprobs_alone(model, ids):
    return (
        model(input_ids=torch.tensor([ids], device=model.device), use_cache=False)
        .logits[0]
        .float()
        .log_softmax(-1)
    )


def score_alone(model, request):
    if isinstance(request, Document):
        # The harness puts a start token before the tokenizer's own.
        ids, first = [0] * request.as_harness + TOKENIZER.encode(request.text), 1
    else:
        ids, first = (
            TOKENIZER.encode(request.prompt + request.text),
            len(TOKENIZER.encode(request.prompt)),
        )
    rows = logprobs_alone(model, ids[:-1])[first - 1 :]
    targets = torch.tensor(ids[first:], device=rows.device)
    return rows.gather(1, targets[:, None]).sum().item(), int((rows.argmax(1) == targets).sum())


def generate_alone(model, prompt, decoding):
    ids, new = TOKENIZER.encode(prompt), []
    while len(new) < decoding.max_new_tokens and 1 not in new:
        new.append(int(logprobs_alone(model, ids + new)[-1].argmax()))
    text = TOKENIZER.decode(new, skip_special_tokens=True)
    return functools.reduce(lambda text, stop: text.split(stop)[0], decoding.stop, text)


def paths(findings):
    return {path for path, _ in findings}


def long_documents(seed):
    """Each fills more than one window."""
    letters = np.random.default_rng(seed).choice(list("qxzjkvw"), (2, 150))
    return [Document("".join(row)) for row in letters]


def assert_windows_right(engine, documents, tolerance=2e-5):
    for document, got in zip(documents, engine.score(documents, WINDOW), strict=True):
        ids, expected = TOKENIZER.encode(document.text), 0
        for first in range(1, len(ids), WINDOW):
            window = ids[: first + WINDOW][-WINDOW - 1 :]
            rows = logprobs_alone(engine.model.module, window[:-1])
            scored = len(ids[first : first + WINDOW])
            expected += rows[range(WINDOW), window[1:]][-scored:].sum().item()
        assert got.logprob == pytest.approx(expected, rel=tolerance)


def assert_scores_right(engine, batch, tolerance=2e-4):
    for request, got in zip(batch, engine.score(batch, WINDOW), strict=True):
        logprob, greedy = score_alone(engine.model.module, request)
        assert got.logprob == pytest.approx(logprob, abs=tolerance, rel=tolerance / 10)
        assert got.greedy_tokens == greedy


def assert_parts_equal_the_whole(project, monkeypatch):
    """Run the project's one task whole, then in two shuffled parts that are stored as JSON."""
    divide, outcomes = Computation.divided, []

    def evaluate_twice(computation, planned, task, prepared, checkpoint):
        requests = TaskRequests(task, task.examples_for(prepared, checkpoint))
        total, stored = len(requests.examples), {}
        whole = task.summarize(prepared, list(requests.score(range(total), checkpoint).values()))
        order = random.Random(0).sample(range(total), total)
        for part in (order[: total // 3], order[total // 3 :]):
            samples = requests.score(part, checkpoint)
            assert list(samples) == part
            stored |= {index: json.dumps(sample) for index, sample in samples.items()}
        joined = task.summarize(prepared, [json.loads(stored[i]) for i in range(total)])
        outcomes.extend([whole, joined])
        return divide(computation, planned, task, prepared, checkpoint)

    monkeypatch.setattr(Computation, "divided", evaluate_twice)
    inprocess.evaluate()
    assert len(outcomes) == 2, project.table("status")
    whole, joined = (dict(_leaves(dataclasses.asdict(scores))) for scores in outcomes)
    assert len(outcomes[0].samples) > 5 and outcomes[0].metrics
    # Other batches round differently.
    close = functools.partial(pytest.approx, rel=1e-4, abs=1e-5)
    assert joined == {key: close(v) if isinstance(v, float) else v for key, v in whole.items()}


def _leaves(value, path=()):
    """Flatten nested data, which `pytest.approx` cannot compare."""
    if isinstance(value, dict | list | Metric):
        for key, each in enumerate(value) if isinstance(value, list) else dict(value).items():
            yield from _leaves(each, (*path, key))
    else:
        yield path, value
