"""Finding the weights in a file and fitting them to a model, with none of the file's code run."""

import collections
import os
import pickle
import random
import re
import uuid
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

from ckpteval.checkpoints.parts import arguments_of
from ckpteval.core.digest import digest_files
from ckpteval.core.errors import UserError
from ckpteval.core.files import stamp
from ckpteval.core.settings import ModelSettings
from ckpteval.core.stamp_cache import cached_by_stamp
from ckpteval.layouts import LAYOUTS
from ckpteval.layouts.base import Candidate, Incomplete, NotACheckpoint
from ckpteval.worker.weights.hashing import digest_weights
from ckpteval.worker.weights.reading import open_tensors, read_all
from support.inprocess import evaluate
from support.models import reference_loss, text_task, tiny_model, tiny_tokenizer
from support.savers import optimizer_of


class Trap:
    """Unpickling it makes a folder."""

    def __reduce__(self):
        return os.mkdir, ("sprung",)


class Scaled(torch.Tensor):
    pass


def outcome(project, content=None, **model):
    if content is not None:
        torch.save(content, project.write("runs/a/model_1.pt", ""))
    tiny_model().config.save_pretrained("base")
    tiny_tokenizer().save_pretrained("base")
    source = {"path": "runs", "model": {"base": "base"} | model}
    project.configure(checkpoints=[source], tasks={"t": text_task(project)})
    evaluate()
    return project.values("t", "loss").get(1) or project.states("t", "reason")[1]


def read_tensors(paths):
    return read_all(open_tensors(paths, ModelSettings()))


def loss_of(seed):
    return pytest.approx(reference_loss(tiny_model(seed=seed)))


def prefixed(prefix, seed=0):
    return {prefix + name: each for name, each in tiny_model(seed=seed).state_dict().items()}


@pytest.mark.parametrize("legacy", [False, True])
def test_tensors_equal_torchs_own_reading(tmp_path, legacy):
    flat = torch.arange(24.0)
    saved = {str(dtype): (flat % 2).to(dtype) for dtype in (torch.bfloat16, torch.int8, torch.bool)}
    saved |= {"view": flat[4:16].view(3, 4).T, "spread": torch.ones(1).expand(2, 3)}
    saved |= {"parameter": torch.nn.Parameter(flat), "scalar": flat[3], "empty": torch.ones(0, 2)}
    saved |= {"complex": flat * 1j} | ({} if legacy else {"fp8": flat.to(torch.float8_e4m3fn)})
    path = str(tmp_path / "x.pt")
    torch.save(saved, path, _use_new_zipfile_serialization=not legacy)
    ours, theirs = read_tensors([path]), torch.load(path)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_a_file_saved_on_a_gpu_loads(project, monkeypatch):
    with monkeypatch.context() as patched:
        patched.setattr(torch.serialization, "location_tag", lambda storage: "cuda:3")
        torch.save(prefixed(""), project.write("runs/a/model_1.pt", ""))
    with pytest.raises(RuntimeError, match="CUDA"):
        torch.load("runs/a/model_1.pt")
    assert outcome(project) == loss_of(0)


def test_weights_key_picks_another_set(project):
    content = {"ema": prefixed("module.", seed=1), "model": prefixed("")}
    assert outcome(project, content) == loss_of(0)
    assert outcome(project, weights_key="ema") == loss_of(1)
    assert "under: ema, model" in outcome(project, weights_key="EMA")
    assert outcome(project) == loss_of(0)
    assert len(project.stored()) == 2


def test_two_models_in_one_state_dict_are_not_confused(project):
    content = {"state_dict": prefixed("student.") | prefixed("teacher.", seed=1)}
    assert "unexpected keys (teacher." in outcome(project, content)
    assert outcome(project, weights_key="state_dict.teacher") == loss_of(1)
    assert outcome(project, rename={"^teacher": None}) == loss_of(0)


def test_rename(project):
    content = {k.replace(".layers.", ".blocks."): v for k, v in prefixed("").items()}
    assert "model.blocks.0" in outcome(project, content)
    assert outcome(project, rename={r"blocks\.(\d+)": r"layers.\1"}) == loss_of(0)
    assert "gives two weights one name" in outcome(project, rename={r"\d+": "0"})


def test_optimizer_state_is_never_read(project):
    model = tiny_model()
    optimizer = optimizer_of(model).state_dict()
    optimizer["state"][0]["exp_avg"].fill_(7)
    assert outcome(project, {"model": model.state_dict(), "adam": optimizer}) == loss_of(0)
    file, before = project.root / "runs/a/model_1.pt", project.stored()
    sevens = np.full(64, 7, np.float32).tobytes()
    file.write_bytes(file.read_bytes().replace(sevens, bytes(len(sevens))))
    assert zipfile.ZipFile(file).testzip()
    assert outcome(project) == loss_of(0)
    assert project.stored() == before
    assert outcome(project, dtype="float64") == loss_of(0)


@pytest.mark.parametrize("place", ["weights", "legacy", "training_args.bin", "args.yaml", "dcp"])
def test_no_pickled_code_runs(project, place):
    folder = project.root / "runs/a/checkpoint-1"
    folder.mkdir(parents=True)
    if place == "dcp":
        dcp.save({"model": prefixed(""), "step": Trap()}, checkpoint_id=folder)
        metadata = pickle.loads((folder / ".metadata").read_bytes())
        metadata.storage_meta = Trap()
        (folder / ".metadata").write_bytes(pickle.dumps(metadata))
    else:
        content = prefixed("") | {"hook": Trap(), "config": collections.defaultdict(Trap)}
        torch.save(
            content, folder / "pytorch_model.bin", _use_new_zipfile_serialization=place != "legacy"
        )
        torch.save(
            {"lr": Trap()} if place == "training_args.bin" else {}, folder / "training_args.bin"
        )
        project.write("runs/a/checkpoint-1/trainer_state.json", "{}")
    if place == "args.yaml":
        project.write("runs/a/args.yaml", "lr: !!python/object/apply:os.mkdir [sprung]")
    assert outcome(project) == loss_of(0)
    assert not Path("sprung").exists()


def test_a_tensor_of_its_own_class_needs_the_opt_in(project):
    content = prefixed("") | {"hook": Trap()}
    content["lm_head.weight"] = content["lm_head.weight"].as_subclass(Scaled)
    reason = outcome(project, content)
    assert "test_weights.Scaled" in reason and "model.trust_pickle" in reason
    assert not Path("sprung").exists()
    assert outcome(project, trust_pickle=True) == loss_of(0)
    assert Path("sprung").exists()


def test_remote_code_runs_only_when_trusted(project, monkeypatch):
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(project.root / "m")
    )
    folder = project.root / "runs/a/checkpoint-1"
    tiny_model().save_pretrained(folder)
    own = (
        '"model_type": "own", "auto_map": {"AutoConfig": "own.C", "AutoModelForCausalLM": "own.M"}'
    )
    (folder / "config.json").write_text(
        (folder / "config.json").read_text().replace('"model_type": "llama"', own)
    )
    (folder / "own.py").write_text(
        "import os, transformers\nos.makedirs('sprung', exist_ok=True)\n"
        "class C(transformers.LlamaConfig):\n    model_type = 'own'\n"
        "class M(transformers.LlamaForCausalLM):\n    config_class = C\n"
    )
    assert "model.trust_remote_code" in outcome(project)
    assert not Path("sprung").exists()
    assert outcome(project, trust_remote_code=True) == loss_of(0)


def test_a_legacy_file_that_does_not_list_a_storage(tmp_path):
    path = tmp_path / "m.pt"
    torch.save({"w": torch.ones(2)}, path, _use_new_zipfile_serialization=False)
    key = re.search(rb"\d{7,}", path.read_bytes())[0]
    path.write_bytes(path.read_bytes().replace(key, b"x" * len(key), 1))
    with pytest.raises(UserError, match="list of storages"):
        read_tensors([str(path)])


def damaged(content, generator):
    content = bytearray(content)
    for _ in range(generator.choice([1, 1, 2, 8])):
        at = generator.randrange(len(content))
        kind = generator.randrange(4)
        if kind == 0:
            content[at] = generator.randrange(256)
        elif kind == 1:  # an opcode that takes a length or an index, and a huge one
            content[at : at + 9] = (
                bytes([generator.choice(b"rjXTB\x8d\x8e\x95\x96")]) + b"\xff" * 3 + b"\x7f\0\0\0\0"
            )
        elif kind == 2:
            content[at : at + 4] = generator.randbytes(4)
        else:
            del content[at + 1 : at + generator.choice([2, 30, 10_000])]
    return bytes(content)


@pytest.mark.parametrize("kind", ["zip", "unchecked zip", "legacy", "safetensors", "dcp", "yaml"])
def test_damaged_files_give_clear_errors(tmp_path, kind, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(uuid, "uuid4", lambda: uuid.UUID(int=1))
    weights = {"a.weight": torch.ones(2, 2), "a.bias": torch.ones(2)}
    if kind == "legacy":
        weights["a.bias"] = weights["a.weight"][0]
    content = {"model": weights, "step": 3, "args": {"p": Path("x"), "n": np.float32(1)}}
    names = {"safetensors": "m.safetensors", "dcp": ".metadata", "yaml": "args.yaml"}
    path = tmp_path / names.get(kind, "m.pt")
    if kind == "dcp":
        dcp.save({"model": weights, "step": 3}, checkpoint_id=".")
    elif kind == "safetensors":
        save_file(weights, path, {"stats": '{"global_step": 3}'})
    elif kind == "yaml":
        path.write_text("a: &a [1, {b: 1e-4}]\nc: *a\nd: !!python/object:x.Y {e: 2001-01-01}\n")
    else:
        torch.save(content, path, _use_new_zipfile_serialization=kind != "legacy")
    if kind == "unchecked zip":  # as with set_crc32_options(False): damage reaches the unpickler
        monkeypatch.setattr("ckpteval.formats.torch_file.require_checksum", lambda *_: None)
    # The old format names a storage by its address, and the damage must be the same in every run.
    whole = re.sub(rb"X.\0\0\0\d{8,}", b"X\4\0\0\0name", path.read_bytes(), flags=re.DOTALL)
    generator, endings = random.Random(kind), collections.Counter()
    for number in range(400):
        path.write_bytes(damaged(whole, generator))
        os.utime(path, ns=(number, number))
        if kind == "yaml":
            endings[type(arguments_of(str(path))[0]).__name__] += 1
            continue
        files = {file.name: stamp(file) for file in tmp_path.iterdir()}
        layout, place = ("distributed", tmp_path) if kind == "dcp" else ("single_file", path)
        try:
            found = LAYOUTS[layout].inspect(
                Candidate(str(place), layout, str(tmp_path), files, str(place)), None
            )
            found.to_json()
            paths = [str(tmp_path / name) for name in found.weights]
            digest_weights(paths)
            read_tensors(paths)
            endings["read"] += 1
        except (Incomplete, NotACheckpoint, UserError) as error:
            assert 10 < len(str(error)) < 600
            endings[type(error).__name__] += 1
    assert len(endings) > 1, endings


def test_a_pickled_adapter_beside_safetensors_is_hashed_as_whole_files(tmp_path):
    paths = [str(tmp_path / "adapter_model.bin"), str(tmp_path / "model.safetensors")]
    torch.save({"a": torch.ones(2)}, paths[0])
    save_file({"w": torch.ones(2)}, paths[1])
    assert digest_weights(paths) == digest_files(paths)


@pytest.mark.parametrize("is_listed", [False, True])
def test_a_file_is_read_again_only_once_it_has_changed(tmp_path, is_listed):
    file, reads = tmp_path / "f", []
    read = cached_by_stamp(4)(lambda _: reads.append(file.read_text()))
    for text in ("one", "three"):
        file.write_text(text)
        for _ in range(2):
            read({str(file): stamp(file)} if is_listed else str(file))
    assert reads == ["one", "three"]
