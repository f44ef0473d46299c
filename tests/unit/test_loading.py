"""Loading large models: in blocks, into memory that is used again, and with nothing fetched."""

import json
import threading

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from ckpteval.core.errors import UserError
from ckpteval.core.settings import ModelSettings
from ckpteval.worker import hasher
from ckpteval.worker.models.huggingface import HuggingFaceLoader
from ckpteval.worker.weights import lazy, reading
from ckpteval.worker.weights.reading import open_tensors, read_all
from support.inprocess import evaluate
from support.models import reference_loss, save_model, text_task, tiny_model, tiny_tokenizer
from support.zero3 import save_as_zero3

FACTORY = """
import weakref
from support.models import tiny_model

built = []

def build(run_args):
    assert not any(earlier() for earlier in built), "the previous model is still in memory"
    model = tiny_model()
    model.cycle = [model]
    built.append(weakref.ref(model))
    return model
"""


def tensors_of(*paths):
    return open_tensors(list(map(str, paths)), ModelSettings())


@pytest.fixture
def block_sizes(monkeypatch):
    """The size of each read, with blocks of 64 bytes."""
    sizes, read = [], lazy._read_bytes
    monkeypatch.setattr(lazy, "_BLOCK", 64)
    monkeypatch.setattr(lazy, "_read_bytes", lambda *given: sizes.append(given[2]) or read(*given))
    return sizes


@pytest.fixture
def loaded(monkeypatch):
    """Each model that is built, kept alive so that no address is used twice by chance."""
    models, build = [], HuggingFaceLoader.build

    def noting(*given):
        built = build(*given)
        models.append(built[0])
        return built

    monkeypatch.setattr(HuggingFaceLoader, "build", noting)
    return models


@settings(max_examples=30)
@given(order=st.permutations(range(3)), start=st.integers(0, 3), step=st.integers(1, 3))
def test_any_view_is_read_in_blocks(tmp_path_factory, order, start, step):
    view = torch.arange(420.0).view(5, 7, 12).permute(order)[start::step, :, 1:]
    torch.save({"w": view}, path := tmp_path_factory.mktemp("view") / "m.pt")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lazy, "_BLOCK", 64)
        assert torch.equal(tensors_of(path)["w"].read(dtype=torch.bfloat16), view.bfloat16())


def test_safetensors_equal_the_librarys_reading(tmp_path):
    dtypes = (
        "float64 float32 float16 bfloat16 int64 int32 int16 int8 uint8 uint16 bool float8_e4m3fn"
    )
    saved = {name: torch.arange(6).view(2, 3).to(getattr(torch, name)) for name in dtypes.split()}
    save_file(saved | {"scalar": torch.tensor(2.0), "none": torch.ones(0, 2)}, tmp_path / "m.sft")
    expected = load_file(tmp_path / "m.sft")
    torch.testing.assert_close(read_all(tensors_of(tmp_path / "m.sft")), expected, rtol=0, atol=0)


@pytest.mark.parametrize("layout", ["safetensors", "torch", "dcp", "zero3"])
def test_no_layout_reads_more_than_a_block_at_once(tmp_path, layout, block_sizes):
    saved = {"a.weight": torch.randn(9, 7), "a.bias": torch.randn(2), "b.weight": torch.randn(40)}
    if layout == "safetensors":
        save_file(saved, tmp_path / "m.safetensors")
    elif layout == "torch":
        torch.save(saved, tmp_path / "m.pt")
    elif layout == "dcp":
        dcp.save(saved, checkpoint_id=tmp_path)
    else:
        save_as_zero3(saved, tmp_path, ranks=3)
    tensors = tensors_of(*sorted(tmp_path.iterdir(), key=lambda p: ("optim" in p.name, p.name)))
    assert not block_sizes
    torch.testing.assert_close(read_all(tensors), saved, rtol=0, atol=0)
    assert 32 < max(block_sizes) <= 64


def test_a_file_that_is_cut_while_it_is_read_is_named(tmp_path):
    save_file({"w": torch.ones(100)}, path := tmp_path / "m.safetensors")
    tensors = tensors_of(path)
    path.write_bytes(path.read_bytes()[:-8])
    with pytest.raises(UserError, match=r"m\.safetensors is corrupt or cannot be read: it ends"):
        read_all(tensors)


def test_pieces_that_overlap_leave_no_part_of_a_tensor_unwritten():
    assert reading._tile((4, 2), [((0, 0), (3, 2)), ((3, 0), (1, 2)), ((4, 0), (0, 2))])
    assert not reading._tile((4, 2), [((0, 0), (3, 2)), ((2, 0), (1, 2))])
    assert not reading._tile((4, 2), [((0, 0), (3, 2)), ((4, 0), (1, 2))])


@pytest.mark.parametrize("are_equal", [True, False])
def test_tied_weights_that_were_saved_twice_are_read_once(project, monkeypatch, are_equal):
    model = tiny_model(tie_word_embeddings=are_equal)
    folder, shapes, read = project.root / "runs/a/step_1", [], lazy.LazyTensor.read
    dcp.save(model.state_dict(), checkpoint_id=folder)
    tiny_model(tie_word_embeddings=True).config.save_pretrained(folder.parent)
    tiny_tokenizer().save_pretrained(folder.parent)
    monkeypatch.setattr(lazy.LazyTensor, "read", lambda *a: shapes.append(a[0].shape) or read(*a))
    project.configure(checkpoints="runs", tasks={"t": text_task(project)})
    evaluate()
    assert project.values("t", "loss") == {1: pytest.approx(reference_loss(model))}
    assert shapes.count(model.lm_head.weight.shape) == (1 if are_equal else 2)


def addresses(model):
    return {weight.data_ptr() for weight in model.parameters()}


def test_checkpoints_of_one_shape_share_their_memory(project, loaded):
    models = {step: save_model(project.root / f"runs/a/checkpoint-{step}", step) for step in (2, 3)}
    models[1] = tiny_model(num_hidden_layers=1)
    models[1].save_pretrained("runs/a/checkpoint-1")
    tiny_tokenizer().save_pretrained("runs/a/checkpoint-1")
    project.configure(tasks={"t": text_task(project)})
    evaluate()
    assert project.values("t", "loss") == pytest.approx(
        {s: reference_loss(m) for s, m in models.items()}
    )
    third, second, first = map(addresses, loaded)
    assert second == third
    assert first.isdisjoint(second)


def test_a_model_that_users_code_has_seen_is_never_overwritten(project, loaded):
    for step in (1, 2):
        save_model(project.root / f"runs/a/checkpoint-{step}", step)
    project.write("mine.py", "def evaluate(ctx):\n    return {'n': len(ctx.model.state_dict())}")
    project.configure(tasks={"t": {"type": "python", "function": "mine.py:evaluate"}})
    evaluate()
    assert addresses(loaded[0]).isdisjoint(addresses(loaded[1]))


def test_a_factorys_first_model_is_freed(project):
    """transformers is imported after it is built, and what exists then is hidden from `gc`."""
    for step in (1, 2):
        save_model(project.root / f"runs/a/checkpoint-{step}", step)
    project.write("mine.py", FACTORY)
    source = {"path": "runs", "model": {"factory": "mine.py:build"}}
    project.configure(checkpoints=[source], tasks={"t": text_task(project)})
    evaluate()
    assert project.states("t") == {1: "done", 2: "done"}, project.states("t", "reason")


def test_the_next_checkpoint_is_read_ahead_although_its_hash_is_known(project, monkeypatch):
    for step in (1, 2):
        save_model(project.root / f"runs/a/checkpoint-{step}", step)
    project.configure(tasks={"t": text_task(project)})
    evaluate()
    read, done = [], threading.Event()
    monkeypatch.setattr(hasher, "digest_weights", lambda paths: (read.extend(paths), done.set()))
    project.configure(tasks={"t": text_task(project, limit=2)})
    evaluate()
    assert done.wait(30)
    assert [path.split("/")[-2] for path in read] == ["checkpoint-1"]


@pytest.mark.parametrize("key", ["attn_implementation", "_attn_implementation"])
def test_no_kernel_is_asked_of_the_hub(project, monkeypatch, loaded, key):
    monkeypatch.delenv("USE_HUB_KERNELS", raising=False)
    model = save_model(folder := project.root / "runs/a/checkpoint-1")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {key: "kernels-community/flash-attn"}))
    project.configure(tasks={"t": text_task(project)})
    evaluate()
    assert project.values("t", "loss") == {1: pytest.approx(reference_loss(model))}
    assert isinstance(loaded[0], transformers.LlamaForCausalLM) and not loaded[0].use_kernels
