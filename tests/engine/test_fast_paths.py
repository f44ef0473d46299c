"""The fast paths against one unbatched forward pass per token sequence."""

import logging

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from ckpteval.core.errors import UserError
from ckpteval.tasks.requests import Continuation, Decoding, Document
from ckpteval.worker.engine import attention, kernels
from ckpteval.worker.engine.model import LanguageModel
from ckpteval.worker.engine.prefix_tree import PrefixTree
from support.engine import (
    BATCH,
    FALLING_BACK,
    FAST,
    PROMPTS,
    TOKENIZER,
    WINDOW,
    assert_scores_right,
    assert_windows_right,
    engine_for,
    generate_alone,
    logprobs_alone,
    long_documents,
    model_of,
    paths,
)
from support.models import SENTENCES, tiny_model

pieces = st.lists(
    st.sampled_from([" the", " cat", " a", "x", " and", " zq", "\n"]), min_size=1, max_size=9
).map("".join)
stems = st.sampled_from(["", "The", SENTENCES[0], SENTENCES[0] + SENTENCES[2]])
prompts = st.builds(lambda stem, piece: f"{stem}{piece}.", stems, pieces)
requests = st.one_of(
    st.builds(Continuation, prompts, pieces.map(" w{}".format)), st.builds(Document, prompts)
)
budgets = st.sampled_from([5, 40, 1024])


@pytest.mark.parametrize("kind", FAST | FALLING_BACK)
@settings(max_examples=12)
@given(batch=st.lists(requests, min_size=1, max_size=8), tokens=budgets)
def test_scores_equal_plain_passes(kind, batch, tokens):
    engine = engine_for(model_of(kind), tokens)
    assert_scores_right(engine, batch)
    if kind != "phi3":  # which may take the fast path while its sequences are short
        by_rows = {"whole rows"}, set()
        by_tree = (set(), {"prefix trees"}) if kind in FALLING_BACK else ({"prefix trees"}, set())
        assert (paths(engine.trust.matched), paths(engine.trust.refused)) in (by_rows, by_tree)


@pytest.mark.parametrize("kind", FAST | FALLING_BACK)
@settings(max_examples=4)
@given(seed=st.integers(0, 99), tokens=st.sampled_from([WINDOW, 1024]))
def test_windows_that_share_nothing_run_as_whole_rows(kind, seed, tokens):
    engine, documents = engine_for(model_of(kind), tokens), long_documents(seed)
    assert_windows_right(engine, documents)
    if kind != "phi3":  # whose scores for the start of a row depend on the row's length
        assert paths(engine.trust.matched) == {"whole rows"}


@pytest.mark.parametrize("kind", [kind for kind in FAST | FALLING_BACK if kind != "phi3"])
@settings(max_examples=6)
@given(stem=stems, endings=st.lists(pieces, min_size=1, max_size=6), tokens=budgets)
def test_generations_equal_plain_passes(kind, stem, endings, tokens):
    engine, decoding = engine_for(model_of(kind), tokens), Decoding(7, stop=("e", "a"))
    texts = [stem + ending for ending in endings]
    expected = [generate_alone(model_of(kind), text, decoding) for text in texts]
    assert [each.text for each in engine.generate(texts, decoding, WINDOW)] == expected
    assert bool(engine.trust.refused) == (kind in FALLING_BACK)


@given(st.lists(st.lists(st.sampled_from([0, 1, 256]), max_size=6), min_size=1, max_size=8))
def test_a_prefix_tree_holds_each_prefix_once(sequences):
    trie = PrefixTree([np.array(s, np.int32) for s in sequences], list(map(len, sequences)))
    assert len(trie) == len({tuple(s[: n + 1]) for s in sequences for n in range(len(s))})
    for sequence, nodes in zip(sequences, trie.tails, strict=True):
        assert trie.tokens[nodes].tolist() == sequence
        if sequence:
            seen = [j for j in range(len(trie)) if j <= nodes[-1] < trie.ends[j]]
            assert seen == nodes.tolist()


def test_a_fast_path_that_is_wrong_is_caught(monkeypatch, caplog):
    """As if the model had a window that nothing declared."""
    original = attention.Layer
    monkeypatch.setattr(attention, "Layer", lambda *fields: original(*fields)._replace(window=None))
    engine, decoding = engine_for(model_of("mistral")), Decoding(5)
    with caplog.at_level(logging.WARNING):
        assert_scores_right(engine, BATCH)
        texts = [each.text for each in engine.generate(PROMPTS, decoding, WINDOW)]
    assert texts == [generate_alone(model_of("mistral"), prompt, decoding) for prompt in PROMPTS]
    assert caplog.text.count("differs from a plain forward pass") == 2


def test_a_wrong_stand_in_is_caught_on_every_path(monkeypatch, caplog):
    """Even one that has passed the test of its own layer."""
    monkeypatch.setattr(kernels, "_rms_norm", lambda norm, hidden: hidden)
    monkeypatch.setattr(kernels, "_agrees", lambda *_: True)
    engine, decoding = engine_for(model_of("llama")), Decoding(5)
    assert_windows_right(engine, long_documents(0))
    texts = [each.text for each in engine.generate(PROMPTS, decoding, WINDOW)]
    assert texts == [generate_alone(model_of("llama"), prompt, decoding) for prompt in PROMPTS]
    assert not engine.trust.matched
    assert caplog.text.count("differs from a plain forward pass") == 4


@pytest.mark.parametrize(
    ("kind", "replaced"),
    [
        ("llama", {"Linear", "LlamaMLP", "LlamaRMSNorm"}),
        ("mistral", {"Linear", "MistralMLP", "MistralRMSNorm"}),
        ("gemma2", {"Linear"}),  # its norm adds one to the weight, and its gate is a GELU
    ],
)
@torch.no_grad()
def test_stand_ins_replace_only_layers_that_they_equal(kind, replaced):
    model = tiny_model(kind, **FAST[kind])
    for name, weight in model.named_parameters():
        if "norm" in name:
            weight.normal_(1, 0.3)
    ids = TOKENIZER.encode(SENTENCES[0])
    expected = logprobs_alone(model, ids)
    with kernels.tuned(LanguageModel(model)):
        assert {type(p).__name__ for p in model.modules() if "forward" in vars(p)} == replaced
        torch.testing.assert_close(logprobs_alone(model, ids), expected, atol=1e-4, rtol=0)
    assert not any("forward" in vars(part) for part in model.modules())


def gated(block, x, activation=F.silu):
    return block.down_proj(activation(block.gate_proj(x)) * block.up_proj(x))


def normed(norm, x, epsilon=None):
    return F.rms_norm(x, x.shape[-1:], eps=epsilon or norm.variance_epsilon)


LOOKALIKES = {
    "one plus weight": ("input_layernorm", lambda n, x: normed(n, x) * (1 + n.weight)),
    "another epsilon": ("input_layernorm", lambda n, x: normed(n, x, 1e-5) * n.weight),
    "another activation": ("mlp", lambda b, x: gated(b, x, F.gelu)),
    "clamped gate": ("mlp", lambda b, x: gated(b, x, lambda g: F.silu(g.clamp(max=7)))),
    "scaled output": ("mlp", lambda b, x: gated(b, x) * 0.5),
    "scaled by less than the self-check sees": ("mlp", lambda b, x: gated(b, x) * 1.001),
    "a second argument": ("mlp", lambda b, x, scale=1: gated(b, x) * scale),
    "reads a weight itself": ("mlp", lambda b, x: gated(b, x) + 0 * b.up_proj.weight.sum()),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("difference", LOOKALIKES)
def test_a_layer_that_only_looks_like_llamas_keeps_its_own_code(difference, dtype):
    """As in remote code, it has the same class name and attributes. No fast path is lost."""
    model, (name, forward) = tiny_model().to(dtype), LOOKALIKES[difference]
    usual, odd = (getattr(layer, name) for layer in model.model.layers)
    odd.__class__ = type(type(usual).__name__, (type(usual),), {"forward": forward})
    with kernels.tuned(LanguageModel(model)):
        assert "forward" not in vars(odd)
        assert ("forward" in vars(usual)) == (name == "mlp" or dtype == torch.float32)
    engine, decoding = engine_for(model), Decoding(4)
    texts = [each.text for each in engine.generate(PROMPTS[:2], decoding, WINDOW)]
    assert_scores_right(engine, BATCH, tolerance=2e-4 if dtype == torch.float32 else 0.2)
    if dtype == torch.float32:
        assert texts == [generate_alone(model, prompt, decoding) for prompt in PROMPTS[:2]]
    assert paths(engine.trust.matched) == {"prefix trees", "cached decoding"}


def test_a_row_that_does_not_fit_is_divided():
    model = tiny_model("granite", **FAST["granite"])

    def fail_if_large(_, __, hidden):
        if hidden.shape[1] > 50:
            raise torch.OutOfMemoryError("injected")

    engine, documents = engine_for(model), long_documents(0)
    with model.model.norm.register_forward_hook(fail_if_large):
        got = [each.logprob for each in engine.score(documents, WINDOW)]
    plain = engine_for(model, trust=False).score(documents, WINDOW)
    assert got == pytest.approx([each.logprob for each in plain], rel=1e-5)
    assert paths(engine.trust.matched) == {"prefix trees"}


@pytest.mark.parametrize("trust", [True, False])
@pytest.mark.parametrize("failing_call", [1, 2, 4])
def test_running_out_of_memory_loses_nothing(trust, failing_call):
    model, sizes = tiny_model(), []

    def sometimes_fail(module, inputs):
        sizes.append(inputs[0].shape[0] * inputs[0].shape[1])
        if len(sizes) == failing_call:
            raise torch.OutOfMemoryError("injected")

    def run(tokens, hook):
        sizes.clear()
        engine = engine_for(model, tokens, trust)
        with model.model.layers[1].register_forward_pre_hook(hook):
            scores = [each.logprob for each in engine.score(BATCH * 2, WINDOW)]
            work = sum(sizes)
            sizes.clear()
            texts = engine.generate(PROMPTS, Decoding(6, temperature=1.0), WINDOW)
        return scores, texts, work, engine

    scores, texts, work, _ = run(32, lambda _, inputs: sizes.append(inputs[0].shape[:2].numel()))
    again, texts_again, more_work, engine = run(32, sometimes_fail)
    assert again == pytest.approx(scores, abs=1e-4)
    assert texts_again == texts
    assert engine.budget.tokens == 8
    assert more_work <= work + WINDOW, "only the batch that failed is done again"
    assert not (trust and engine.trust.refused)


def test_memory_that_never_suffices_is_reported():
    model = tiny_model()

    def always_fail(*_):
        raise torch.OutOfMemoryError("injected")

    model.model.layers[0].register_forward_pre_hook(always_fail)
    with pytest.raises(UserError, match="out of memory, even with the smallest batch"):
        engine_for(model).score(BATCH, WINDOW)


def test_ties_go_to_the_first_token():
    model = tiny_model()
    model.lm_head.weight.data.zero_()
    assert [each.greedy_tokens for each in engine_for(model).score(BATCH, WINDOW)] == [0] * len(
        BATCH
    )


@pytest.mark.parametrize("trust", [True, False])
def test_saved_generation_settings_are_ignored(trust):
    model, decoding = tiny_model(), Decoding(12)
    model.generation_config.update(do_sample=True, repetition_penalty=50.0, no_repeat_ngram_size=1)
    texts = [
        each.text for each in engine_for(model, trust=trust).generate(PROMPTS, decoding, WINDOW)
    ]
    assert texts == [generate_alone(model, prompt, decoding) for prompt in PROMPTS]


def test_sampling_is_seeded_by_row_and_follows_the_distribution():
    model, decoding = model_of("llama"), Decoding(1, temperature=0.7, top_k=3, seed=5)
    texts = [each.text for each in engine_for(model).generate(["The cat"] * 600, decoding, WINDOW)]
    few = engine_for(model, tokens=16, trust=False).generate(["The cat"] * 9, decoding, WINDOW)
    assert [each.text for each in few] == texts[:9]
    top = logprobs_alone(model, TOKENIZER.encode("The cat"))[-1].topk(3)
    expected = {}
    for token, share in zip(top.indices, (top.values / 0.7).softmax(0).tolist(), strict=True):
        expected[TOKENIZER.decode(token)] = expected.get(TOKENIZER.decode(token), 0) + share
    assert {text: texts.count(text) / 600 for text in set(texts)} == pytest.approx(
        expected, abs=0.06
    )
    narrow = engine_for(model).generate(["The cat"] * 9, decoding._replace(top_p=0.01), WINDOW)
    assert {each.text for each in narrow} == {TOKENIZER.decode(top.indices[0])}


@pytest.mark.gpu
@pytest.mark.parametrize("kind", FAST)
def test_on_a_gpu(kind):
    model, decoding = tiny_model(kind, **FAST[kind]).cuda(), Decoding(7, stop=("e",))
    engine = engine_for(model, tokens=None)
    assert_scores_right(engine, BATCH, tolerance=2e-3)
    assert_windows_right(engine, long_documents(0), tolerance=2e-4)
    texts = [each.text for each in engine.generate(PROMPTS, decoding, WINDOW)]
    assert texts == [generate_alone(model, prompt, decoding) for prompt in PROMPTS]
    assert not engine.trust.refused


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_other_precisions_take_the_fast_path(dtype):
    engine = engine_for(tiny_model().to(dtype))
    exact = [each.logprob for each in engine_for(tiny_model()).score(BATCH, WINDOW)]
    assert [each.logprob for each in engine.score(BATCH, WINDOW)] == pytest.approx(exact, rel=0.02)
    engine.generate(PROMPTS, Decoding(4), WINDOW)
    assert not engine.trust.refused
