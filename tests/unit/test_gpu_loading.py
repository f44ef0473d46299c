"""What loading does for a GPU, as far as it can be seen without one."""

import json
from types import SimpleNamespace

import pytest
import torch
import transformers
from safetensors.torch import save_file
from torch.multiprocessing.reductions import StorageWeakRef
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer
from transformers.quantizers.quantizer_mxfp4 import Mxfp4HfQuantizer

from ckpteval.worker.models.placement import SpareWeights, device_map
from support.engine import GROUPED, model_of
from support.inprocess import evaluate
from support.models import reference_loss, text_task, tiny_model, tiny_tokenizer


@pytest.fixture
def two_gpus(monkeypatch):
    """Of 80 GB each. Gives a list that grows whenever torch's cache is emptied."""
    emptied = []
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (80e9, 80e9))
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: emptied.append(True))
    return emptied


def test_the_previous_weights_go_back_to_the_allocator_before_loading(two_gpus):
    """transformers reserves room for the whole model first, and two of 54 GB do not fit."""
    weights = [torch.nn.Parameter(torch.ones(3))]
    storage = StorageWeakRef(weights[0].untyped_storage())
    spare = SpareWeights(weights, {"w": SimpleNamespace(shape=(3,))})
    weights.clear()
    assert not storage.expired()
    assert device_map(54e9, spare) == "cuda:0"
    assert storage.expired()
    assert not two_gpus


@pytest.mark.parametrize(("size", "place"), [(16e9, "cuda:0"), (65e9, "auto"), (None, "auto")])
def test_a_model_is_spread_unless_it_is_known_to_fit(two_gpus, size, place):
    assert device_map(size, SpareWeights([], {})) == place


def save_quantised(model, folder, tensors, **settings):
    model.config.save_pretrained(folder)
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    tiny_tokenizer().save_pretrained(folder)


def save_fp8(folder):
    model = tiny_model().requires_grad_(False)
    tensors = model.state_dict()
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        weight, tensors[name] = tensors[name], (tensors[name] * 4).to(torch.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = torch.full([size // 16 for size in weight.shape], 0.25)
        weight.copy_(tensors[name].float() / 4)
    save_quantised(model, folder, tensors, quant_method="fp8", weight_block_size=[16, 16])
    return model


def save_mxfp4(folder):
    sizes = GROUPED | {"intermediate_size": 32, "num_local_experts": 4, "num_experts_per_tok": 2}
    model = tiny_model("gpt_oss", **sizes).requires_grad_(False)
    tensors = model.state_dict()
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    for name in [name for name in tensors if name.endswith("_proj")]:
        weight = tensors.pop(name).mT
        codes = torch.randint(16, weight.shape)
        weight.copy_(torch.cat([values, -values])[codes] / 16)
        tensors[f"{name}_blocks"] = (codes[..., ::2] + 16 * codes[..., 1::2]).byte()[:, :, None]
        tensors[f"{name}_scales"] = torch.full((*weight.shape[:2], 1), 127 - 4).byte()
    save_quantised(model, folder, tensors, quant_method="mxfp4")
    return model


@pytest.mark.skipif(
    transformers.__version__.startswith("5.0."),
    reason="it needs triton for FP8, and widens MXFP4 only to bfloat16",
)
@pytest.mark.parametrize(
    ("save", "quantizer"), [(save_fp8, FineGrainedFP8HfQuantizer), (save_mxfp4, Mxfp4HfQuantizer)]
)
def test_quantised_weights_need_no_kernel_from_the_hub(project, monkeypatch, save, quantizer):
    monkeypatch.setenv("USE_HUB_KERNELS", "NO")
    # On an H100 this check passes, so transformers does not fall back to widening the weights.
    monkeypatch.setattr(quantizer, "validate_environment", lambda *_, **__: None)
    model = save(project.root / "runs/a/checkpoint-1")
    project.configure(tasks={"t": text_task(project)})
    evaluate()
    assert project.states("t", "reason") == {1: ""}
    assert project.values("t", "loss") == {1: pytest.approx(reference_loss(model), rel=1e-5)}


def test_importing_an_architecture_fetches_no_kernel(project):
    pytest.importorskip("kernels")
    folder = project.root / "runs/a/checkpoint-1"
    model_of("gpt_neo").save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    project.configure(tasks={"t": text_task(project)})
    project.run()
    assert project.values("t", "loss") == {1: pytest.approx(reference_loss(model_of("gpt_neo")))}
    assert "kernels-community" not in project.logs()


LAZY_FACTORY = """
from torch import nn

def build(args):
    return nn.Sequential(nn.Embedding(5, 3), nn.LazyLinear(5))

def evaluate(ctx):
    weight = ctx.model[1].weight
    return {"bytes": weight.element_size(), "sum": weight.double().sum().item()}
"""


def test_a_factory_with_lazy_layers_loads_in_bfloat16(project):
    saved = torch.nn.Sequential(torch.nn.Embedding(5, 3), torch.nn.Linear(3, 5)).bfloat16()
    torch.save(saved.state_dict(), project.write("runs/a/step_1.pt", ""))
    project.write("mine.py", LAZY_FACTORY)
    project.configure(
        checkpoints={"path": "runs", "model": {"factory": "mine.py:build", "dtype": "bfloat16"}},
        tasks={"t": {"type": "python", "function": "mine.py:evaluate"}},
    )
    evaluate()
    assert project.values("t", "bytes") == {1: 2}
    assert project.values("t", "sum") == {1: pytest.approx(saved[1].weight.double().sum().item())}
