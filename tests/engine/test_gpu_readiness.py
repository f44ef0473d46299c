"""What matters on a GPU and can be seen without one: memory, devices, kernels and waits."""

import sys

import peft
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from ckpteval.tasks.requests import Decoding
from ckpteval.worker.engine import head, plain, tree
from ckpteval.worker.engine.scores import TokenScores
from support.engine import (
    BATCH,
    FAST,
    PROMPTS,
    WINDOW,
    assert_scores_right,
    engine_for,
    long_documents,
    paths,
)
from support.models import tiny_model

VOCABULARY = 40_000


class LargestResult(TorchDispatchMode):
    """The most values in any tensor that was computed, views of the weights aside."""

    values = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if torch.is_tensor(result) and not func.is_view and not result.is_mkldnn:
            self.values = max(self.values, result.numel())
        return result


def with_unknown_scaling(model):
    model.register_forward_hook(lambda _, __, out: setattr(out, "logits", out.logits * 0.7))
    return model


def with_adapted_head(model):
    config = peft.LoraConfig(target_modules=["lm_head"], init_lora_weights=False)
    return peft.get_peft_model(model, config).get_base_model().eval()


@pytest.mark.parametrize(
    ("kind", "change"),
    [(kind, None) for kind in ("llama", "gemma2", "cohere", "granite")]
    + [("llama", with_unknown_scaling), ("llama", with_adapted_head)],
)
def test_logits_never_exceed_a_tile(kind, change, monkeypatch):
    most = 4 * VOCABULARY
    monkeypatch.setattr(head, "_CPU_TILE", most)
    monkeypatch.setattr(head, "_CPU_WHOLE_ROWS", most)
    model = tiny_model(kind, **FAST[kind], vocab_size=VOCABULARY)
    engine, documents = engine_for(change(model) if change else model), long_documents(0)
    assert_scores_right(engine, BATCH)  # and the self-check, which is not tiled, is over
    engine.score(documents, WINDOW)
    assert paths(engine.trust.matched) == {"prefix trees", "whole rows"}
    with LargestResult() as largest:
        engine.score(BATCH, WINDOW)
        engine.score(documents, WINDOW)
    assert VOCABULARY / 2 < largest.values <= most


def test_cudnn_attention_is_ruled_out_on_every_path():
    model, enabled = tiny_model(), set()
    layer = model.model.layers[0]
    with layer.register_forward_pre_hook(
        lambda *_: enabled.add(torch.backends.cuda.cudnn_sdp_enabled())
    ):
        for trust in (True, False):
            engine_for(model, trust=trust).score(BATCH, WINDOW)
            engine_for(model, trust=trust).generate(PROMPTS, Decoding(2), WINDOW)
    assert enabled == {False}
    assert torch.backends.cuda.cudnn_sdp_enabled(), "users' own code keeps torch's default"


class Fetches(TorchFunctionMode):
    """Counts the engine's calls that would make the host wait for a GPU.

    Where a model makes its own mask, transformers adds one such call to each forward pass.
    """

    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        waits = func.__name__ in ("cpu", "item", "tolist", "__bool__", "__float__", "nonzero")
        self.count += waits and not sys._getframe(1).f_code.co_filename.endswith("masking_utils.py")
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    ("requests", "tokens", "trust"),
    [(BATCH, 16, True), (long_documents(0) + long_documents(1), WINDOW, True), (BATCH, 16, False)],
)
def test_scoring_does_not_wait_for_each_batch(requests, tokens, trust):
    model, batches = tiny_model(), []
    engine = engine_for(model, tokens, trust)
    engine.score(requests, WINDOW)
    with model.model.norm.register_forward_hook(lambda *_: batches.append(1)), Fetches() as fetches:
        engine.score(requests, WINDOW)
    assert len(batches) >= 6
    assert fetches.count == 1


def spread_over_two_devices(model):
    """As accelerate does it: each layer's inputs are moved to the layer's device."""
    first, second = torch.device("meta:0"), torch.device("meta:1")
    late = (model.model.layers[1], model.model.norm, model.lm_head)
    for module in model.modules():
        device = second if any(module in set(each.modules()) for each in late) else first
        for table in (module._parameters, module._buffers):
            table |= {
                n: torch.empty_like(t, device=device) for n, t in table.items() if t is not None
            }

    def move(_, args, kwargs):
        return torch.utils._pytree.tree_map_only(
            torch.Tensor, lambda t: t.to(second), (args, kwargs)
        )

    for module in late:
        module.register_forward_pre_hook(move, with_kwargs=True)


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_no_tensor_is_left_on_another_device(kind, monkeypatch):
    """Fake tensors hold no values, but refuse an operation on two devices just as CUDA does."""
    monkeypatch.setattr(TokenScores, "collected", lambda self: self._waiting)
    model = tiny_model(kind, **FAST[kind], tie_word_embeddings=False)
    real = engine_for(model)
    output_layer, encoded = real._head, real.encoder.requests(BATCH, WINDOW)
    with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
        spread_over_two_devices(model)
        with pytest.raises(RuntimeError, match=r"two (different )?devices"):
            model.lm_head.weight[0] + model.model.embed_tokens.weight[0]
        engine = engine_for(model, 40)
        output_layer._model = engine.model
        given = engine.model, encoded.spans, engine.budget, lambda share: None
        batches = [
            *tree.score(engine.model, output_layer, encoded.spans, encoded.trie, *given[2:]),
            *plain.score(*given, output_layer),
            *plain.score(*given),
        ]
    assert {str(scores.device) for _, scores in batches} == {"meta:1"}
