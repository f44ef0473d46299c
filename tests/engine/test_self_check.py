"""The self-check accepts what differs only by rounding, refuses the rest, and costs no result."""

import dataclasses
import functools
import json
import logging

import pytest
import torch
import transformers

from ckpteval.tasks.requests import Continuation, Decoding, Document
from ckpteval.worker.engine import decoding, selfcheck, tree
from ckpteval.worker.engine.budget import Budget
from ckpteval.worker.engine.diagnosis import check_fast_paths
from ckpteval.worker.engine.language import LanguageEngine, Trust
from ckpteval.worker.engine.model import LanguageModel
from ckpteval.worker.engine.precision import HigherPrecision
from ckpteval.worker.engine.tokenization import Encoder
from support.engine import (
    BATCH,
    FAST,
    PROMPTS,
    TOKENIZER,
    WINDOW,
    engine_for,
    logprobs_alone,
    long_documents,
    paths,
)
from support.models import SENTENCES, hub_model, tiny_model


def see_other_requests(patch):
    def causal(self, queries, keys, window):
        return self._nodes[0, keys] <= self._nodes[0, queries, None]

    patch.setattr(tree._TreeAttention, "_visible", causal)


def count_positions_along_the_stream(patch):
    body = tree.Head.body

    def wrongly(self, wanted, **inputs):
        if "position_ids" in inputs:
            first = inputs["position_ids"][:, :1]
            inputs["position_ids"] = first + torch.arange(inputs["input_ids"].shape[1])
        return body(self, wanted, **inputs)

    patch.setattr(tree.Head, "body", wrongly)


def see_padding(patch):
    mask = decoding._RowCache._mask
    patch.setattr(decoding._RowCache, "_mask", lambda *given: torch.zeros_like(mask(*given)))


def decode_one_position_late(patch):
    step = decoding._RowCache.step
    patch.setattr(decoding._RowCache, "step", lambda self: step(self) + 1)


FAULTS = [
    (see_other_requests, "prefix trees"),
    (count_positions_along_the_stream, "prefix trees"),
    (see_padding, "cached decoding"),
    (decode_one_position_late, "cached decoding"),
]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", FAST)
def test_correct_paths_are_accepted_in_half_precision(kind, dtype, caplog):
    engine = engine_for(tiny_model(kind, **FAST[kind]).to(dtype))
    with caplog.at_level(logging.INFO):
        engine.score(BATCH, WINDOW)
        engine.score(long_documents(0), WINDOW)
        engine.generate(PROMPTS, Decoding(4), WINDOW)
    assert paths(engine.trust.matched) == {"prefix trees", "whole rows", "cached decoding"}
    assert "cannot be measured" not in caplog.text


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("fault", "path"), FAULTS)
def test_wrong_paths_are_refused(fault, path, dtype, monkeypatch, caplog):
    fault(monkeypatch)
    engine = engine_for(tiny_model().to(dtype))
    engine.score(BATCH, WINDOW)
    engine.generate(PROMPTS, Decoding(4), WINDOW)
    assert path in paths(engine.trust.refused)
    assert "differs from a plain forward pass" in caplog.text


def test_a_task_in_pieces_is_checked_again_only_for_a_larger_piece(caplog):
    def checks(engine, requests):
        caplog.clear()
        with caplog.at_level(logging.INFO):
            engine.score(requests, WINDOW)
        return caplog.text.count("prefix trees matched")

    engine = engine_for(tiny_model())
    shorter = [Continuation(SENTENCES[0], f" {word}") for word in SENTENCES[1].split()]
    pieces = [shorter[:2], shorter[:2][::-1], shorter, BATCH, shorter[1:], BATCH[2:]]
    assert [checks(engine, piece) for piece in pieces] == [1, 0, 1, 1, 0, 0]
    assert checks(dataclasses.replace(engine, task=lambda: "another"), shorter) == 1


def test_a_first_piece_without_padding_does_not_vouch_for_the_others(caplog):
    engine, longest = engine_for(tiny_model()), max(PROMPTS, key=len)
    with caplog.at_level(logging.INFO):
        for piece in ([longest] * 8, PROMPTS, [longest] * 2):
            engine.generate(piece, Decoding(4), WINDOW)
    assert caplog.text.count("cached decoding matched") == 2


def test_a_fault_of_half_precision_alone_is_refused(monkeypatch):
    attend = tree.attend

    def faulty(layer, query, *rest):
        return attend(layer, query, *rest) * (query.dtype != torch.bfloat16)

    monkeypatch.setattr(tree, "attend", faulty)
    engine = engine_for(tiny_model().bfloat16())
    engine.score(BATCH, WINDOW)
    assert paths(engine.trust.refused) == {"prefix trees"}


@pytest.mark.parametrize("kind", ["llama", "gpt2", "mixtral", "gemma2"])
def test_higher_precision_equals_a_converted_model(kind):
    model, ids = tiny_model(kind, **FAST[kind]).bfloat16(), TOKENIZER.encode(SENTENCES[0])
    rounded = logprobs_alone(model, ids)
    with HigherPrecision(torch.bfloat16):
        got = logprobs_alone(model, ids)
    assert {weight.dtype for weight in model.parameters()} == {torch.bfloat16}
    expected = logprobs_alone(model.float(), ids)
    torch.testing.assert_close(got, expected, atol=1e-4, rtol=0)
    assert (rounded - expected).abs().max() > 1e-3


def fail_plain_passes_beyond(model, length):
    """As where the model's own attention is quadratic in memory, and the engine's is not."""

    def fail(_, inputs):
        if model.config._attn_implementation != "ckpteval" and inputs[0].shape[1] > length:
            raise torch.OutOfMemoryError("injected")

    return model.model.layers[0].register_forward_pre_hook(fail)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_check_that_does_not_fit_costs_no_result(dtype):
    model = tiny_model().to(dtype)
    roomy, tight = engine_for(model), engine_for(model)
    expected = roomy.score(BATCH, WINDOW), roomy.generate(PROMPTS, Decoding(4), WINDOW)
    with fail_plain_passes_beyond(model, 20):
        got = tight.score(BATCH, WINDOW), tight.generate(PROMPTS, Decoding(4), WINDOW)
    assert got == expected
    assert paths(tight.trust.matched) == {"prefix trees", "cached decoding"}
    assert tight.budget.tokens == 1024


def test_a_shortened_check_still_refuses(monkeypatch, caplog):
    see_other_requests(monkeypatch)
    monkeypatch.setattr(selfcheck, "_LONGEST_ON_A_CPU", 20)
    model, lengths = tiny_model(), []
    engine = engine_for(model)

    def note(_, inputs):
        if model.config._attn_implementation != "ckpteval" and not engine.trust.refused:
            lengths.append(inputs[0].shape[1])

    with model.model.layers[0].register_forward_pre_hook(note):
        engine.score(BATCH, WINDOW)
    assert "differs from a plain forward pass" in caplog.text
    assert max(lengths) < 20


def test_the_diagnosis_passes_here_and_names_a_broken_path(monkeypatch):
    monkeypatch.setattr(
        "ckpteval.worker.engine.diagnosis._FAMILIES", {"Llama": {"model_type": "llama"}}
    )
    assert [works for _, works, _ in check_fast_paths("cpu")] == [True, True]
    see_other_requests(monkeypatch)
    for _, works, detail in check_fast_paths("cpu"):
        assert not works
        assert "not using prefix trees" in detail and "envs/requirements.txt" in detail


@pytest.mark.gpu
def test_the_diagnosis_passes_on_a_gpu():
    assert [each for each in check_fast_paths("cuda:0") if not each[1]] == []


REAL = ["EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M-Instruct"]


@functools.cache
def published(name):
    folder = hub_model(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    return model, transformers.AutoTokenizer.from_pretrained(folder)


def real_engine(name):
    model, tokenizer = published(name)
    language = LanguageModel(model)
    return LanguageEngine(language, Encoder(tokenizer), Budget(None, language.device), Trust())


def rows_of(path, first, count):
    return list(map(json.loads, path.read_text().splitlines()[first : first + count]))


def run_tasks(engine, data, first):
    """Multiple choice, one scored word, windows and generation, on the rows from `first` on."""
    arc = rows_of(data / "arc_easy/test.jsonl", first, 3)
    prompts = [f"{row['query']}\nAnswer:" for row in arc]
    choices = [(p, c) for p, row in zip(prompts, arc, strict=True) for c in row["choices"]]
    engine.score([Continuation(prompt, f" {choice}") for prompt, choice in choices], 1024)
    texts = [row["text"] for row in rows_of(data / "lambada/test.jsonl", first, 3)]
    cuts = [text.rindex(" ") for text in texts]
    engine.score([Continuation(t[:n], t[n:]) for t, n in zip(texts, cuts, strict=True)], 1024)
    engine.score([Document(texts[0] + texts[1])], 48)
    engine.generate(prompts, Decoding(8), 1024)


@pytest.mark.slow
@pytest.mark.parametrize("name", REAL)
def test_published_models_take_the_fast_paths_in_bfloat16(name, shared_data, caplog):
    engine = real_engine(name)
    for first in range(0, 18 if "pythia" in name else 6, 3):
        run_tasks(engine, shared_data, first)
    assert not engine.trust.refused, caplog.text
    assert {"prefix trees", "cached decoding"} <= paths(engine.trust.matched)


@pytest.mark.slow
@pytest.mark.parametrize("name", REAL)
@pytest.mark.parametrize(("fault", "path"), FAULTS)
def test_published_models_refuse_wrong_paths_in_bfloat16(
    name, fault, path, shared_data, monkeypatch
):
    fault(monkeypatch)
    engine = real_engine(name)
    run_tasks(engine, shared_data, 0)
    assert path in paths(engine.trust.refused)
    assert path not in paths(engine.trust.matched)
