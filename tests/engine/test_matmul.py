"""Each matrix kernel gives torch's own product, and one that is absent or imprecise is not used."""

import pytest
import torch
import torch.nn.functional as F

from ckpteval.tasks.requests import Decoding
from ckpteval.worker.engine import matmul
from support.engine import (
    BATCH,
    PROMPTS,
    WINDOW,
    assert_scores_right,
    engine_for,
    generate_alone,
    model_of,
)
from support.models import tiny_model

ALL = [*matmul._KERNELS, matmul._PACKED]


@pytest.fixture(autouse=True)
def measured_anew():
    matmul.fastest.cache_clear()
    yield
    matmul.fastest.cache_clear()


def make_fastest(patch, name, dtype=torch.float32):
    if name not in matmul.time_kernels(dtype, 16):
        pytest.skip(f"this torch has no {name}")
    patch.setattr(matmul, "time_kernels", lambda *_: dict.fromkeys(ALL, 2.0) | {name: 1.0})
    patch.setattr(matmul, "_SMALLEST_TUNED", 1)


@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_the_engine_is_right_with_each_kernel(name, kind, monkeypatch):
    make_fastest(monkeypatch, name)
    engine, decoding = engine_for(model_of(kind)), Decoding(5)
    assert_scores_right(engine, BATCH)
    texts = [each.text for each in engine.generate(PROMPTS, decoding, WINDOW)]
    assert texts == [generate_alone(model_of(kind), prompt, decoding) for prompt in PROMPTS]
    assert not engine.trust.refused
    assert bool(engine.model.matmul._packed) == (name == matmul._PACKED)
    assert matmul.fastest(torch.float32, False).kernel is matmul._KERNELS.get(name, F.linear)


def test_packed_weights_are_not_used_while_rounding_is_measured(monkeypatch):
    make_fastest(monkeypatch, matmul._PACKED, torch.bfloat16)
    engine = engine_for(tiny_model(vocab_size=2048).bfloat16())
    engine.score(BATCH, WINDOW)
    assert not engine.trust.refused
    assert {each.dtype for each in engine.model.matmul._packed.values()} == {torch.bfloat16}


def test_a_large_model_is_not_packed(monkeypatch):
    make_fastest(monkeypatch, matmul._PACKED)
    multiply = matmul.Matmul(model_bytes=10**9)
    multiply(torch.ones(8, 4), torch.ones(4, 4), None)
    assert not multiply._packed


def absent(*_):
    raise AttributeError("'_OpNamespace' 'mkldnn' object has no attribute")


def in_bfloat16(rows, weight, bias):
    return F.linear(rows.bfloat16(), weight.bfloat16(), bias.bfloat16()).float()


@pytest.mark.parametrize("kernel", [absent, in_bfloat16])
def test_a_kernel_that_is_absent_or_imprecise_is_passed_over(kernel, monkeypatch):
    monkeypatch.setattr(matmul, "_KERNELS", {"torch's default": F.linear, "other": kernel})
    monkeypatch.setattr(matmul, "_pack", absent)
    assert list(matmul.time_kernels(torch.float32, 16)) == ["torch's default"]
    assert matmul.fastest(torch.float32, False) == (F.linear, False)
