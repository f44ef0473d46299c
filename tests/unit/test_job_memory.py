"""What a job asks for, and what `check` says of a model that is too large."""

import json
import shutil
import struct

import pytest
import torch
import torch.distributed.checkpoint as dcp

from ckpteval.config.project import Project
from ckpteval.control import commands
from ckpteval.core.gpus import Gpu
from ckpteval.core.settings import Resources
from ckpteval.layouts import sizes
from ckpteval.planning import memory
from ckpteval.planning.machine import Machine
from support.inprocess import CONFIG, open_session
from support.models import tiny_model

CLUSTER = Machine(1, cluster_jobs=2)
VALUES = 7 << 30  # 14 GiB in bfloat16


@pytest.fixture(autouse=True)
def measure_afresh(monkeypatch):
    monkeypatch.setattr(sizes, "_measured", {})
    monkeypatch.setattr(sizes, "_WORTH_MEASURING", 0)


def save_large(project, folder="runs/a/checkpoint-1", values=VALUES):
    """A sparse file, which takes no room."""
    entry = {"dtype": "BF16", "shape": [values], "data_offsets": [0, 2 * values]}
    header = json.dumps({"w": entry}).encode()
    project.write(f"{folder}/config.json", "{}")
    path = project.write(f"{folder}/model.safetensors", struct.pack("<Q", len(header)) + header)
    with path.open("ab") as file:
        file.truncate(8 + len(header) + 2 * values)


def asked_for(project, **config):
    project.configure(**config)
    session = open_session(CLUSTER, read_only=True)
    jobs = session.plan(session.statuses)
    return {job.checkpoints[0].run: job.resources.mem_mb for job in jobs}


@pytest.mark.parametrize(
    ("resources", "model", "gibibytes"),
    [
        ({}, {}, 14),
        ({"gpu": 0}, {}, 28),
        ({"gpu": 0}, {"dtype": "bfloat16"}, 14),
        ({"gres": "gpu:a100-80gb:1"}, {"dtype": "float64"}, 56),
    ],
)
def test_a_job_asks_for_its_loaded_weights(project, resources, model, gibibytes):
    save_large(project)
    project.save(1, run="small")
    asked = asked_for(project, checkpoints=[{"path": "runs", "model": model}], resources=resources)
    assert 1.3 * gibibytes < asked["a"] / 1024 < 1.3 * gibibytes + 5
    assert asked["small"] == 16000


def test_the_config_has_the_last_word(project):
    save_large(project)
    assert asked_for(project, resources={"mem_mb": 16000}) == {"a": 16000}
    assert asked_for(project, resources={"max_mem_mb": 20000}) == {"a": 20000}
    save_large(project, "other/b/checkpoint-1")
    sources = [{"path": "runs", "resources": {"mem_mb": 16000}}, "other"]
    asked = asked_for(project, checkpoints=sources)
    assert asked["a"] == 16000 < asked["b"]


def test_checkpoints_that_the_trainer_has_deleted(project):
    for run, mode in {"held": "auto", "gone": "none"}.items():
        tiny_model().save_pretrained(project.root / f"{run}/checkpoint-1")
        project.configure(output=f"of-{run}", checkpoints=[run], hold={"mode": mode})
        open_session().close()
        shutil.rmtree(project.root / f"{run}/checkpoint-1")
        session = open_session(read_only=True)
        (status,) = session.statuses
        values = memory.weights_of(status.run, status.checkpoint).values
        exact = tiny_model().num_parameters()
        assert values == exact if run == "held" else values >= exact


def test_an_adapter_needs_room_for_its_base(project):
    save_large(project, "base")
    folder = project.save(1)
    (folder / "config.json").unlink()
    (folder / "model.safetensors").rename(folder / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "base_model_name_or_path": "base"}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    assert asked_for(project)["a"] > 1.3 * 14 * 1024


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("layout", ["dcp", "torch", "zero3", "safetensors"])
def test_the_optimizers_state_is_not_counted(project, layout):
    model = tiny_model().to(torch.bfloat16)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.tensor([[1]])).logits.sum().backward()
    optimizer.step()
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    folder = project.root / "runs/a/checkpoint-1"
    folder.mkdir(parents=True)
    if layout == "dcp":
        dcp.save(state, checkpoint_id=folder, no_dist=True)
    elif layout == "safetensors":
        model.float().save_pretrained(folder, max_shard_size="50KB")
    elif layout == "torch":
        torch.save(state, folder / "model.pt")
    else:
        shapes = {name: each.shape for name, each in model.named_parameters()}
        flat = torch.zeros(model.num_parameters())
        saved = {"module": {}, "param_shapes": [shapes], "dp_world_size": 1}
        torch.save(saved, folder / "zero_pp_rank_0_mp_rank_00_model_states.pt")
        saved = {"optimizer_state_dict": {"fp32_flat_groups": [flat], "moments": flat.repeat(2)}}
        torch.save(saved, folder / "bf16_zero_pp_rank_0_mp_rank_00_optim_states.pt")
    project.configure(checkpoints=[{"path": "runs", "settle": 0}])
    session = open_session(read_only=True)
    (status,) = session.statuses
    weights = memory.weights_of(status.run, status.checkpoint)
    assert weights.loaded(on_gpu=False) == 4 * model.num_parameters()
    assert (
        weights.loaded(on_gpu=True)
        == (2 if layout in ("dcp", "torch") else 4) * model.num_parameters()
    )


@pytest.mark.parametrize(
    ("resources", "gibibytes", "gpus", "expected"),
    [
        ({}, 64, [], None),
        ({"mem_mb": 16000}, 64, [], "28.0 GB in float32 on a CPU, and resources.mem_mb is 16000"),
        ({"max_mem_mb": 20000}, 64, [], "resources.max_mem_mb is 20000, so it cannot fit"),
        ({}, 16, [], "cannot fit this machine's memory of 16.0 GB"),
        ({"mem_mb": 16000}, 16, [24], None),
        ({"mem_mb": 8000}, 16, [24], "on a GPU, and resources.mem_mb is 8000"),
        ({}, 64, [12, 12], "cannot fit the 12.0 GB of a job's GPUs"),
        ({"gpu": 2}, 64, [12, 12], None),
        ({"gres": "gpu:1g.10gb:1"}, 64, [], "cannot fit the 10.0 GB of a job's GPUs"),
        ({"gpu_model": "a100-40gb"}, 64, [], None),
    ],
)
def test_check(project, monkeypatch, capsys, resources, gibibytes, gpus, expected):
    machine = Machine(1, gpus=list(map(str, range(len(gpus)))), memory=gibibytes << 30)
    monkeypatch.setattr(commands, "Machine", lambda *_, **__: machine)
    monkeypatch.setattr(memory, "identify", lambda index: Gpu(index, index, gpus[int(index)] << 30))
    monkeypatch.setenv("PATH", "")
    save_large(project)
    project.configure(resources=resources)
    commands.check(Project.load(CONFIG))
    warnings = [line for line in capsys.readouterr().out.splitlines() if "warning" in line]
    assert [expected in line and "a@1" in line for line in warnings] == [True] * bool(expected)


def test_a_narrower_dtype_is_suggested_for_the_cpu_although_a_gpu_is_named(monkeypatch):
    monkeypatch.setattr(memory.shutil, "which", lambda _: None)
    weights = memory.Weights(7 << 30, None, 2, built_on_host=False)
    (warning,) = memory.why_it_cannot_fit(weights, Resources(gpu=1), [], 16 << 30)
    assert warning.endswith("use a larger machine or a GPU, or set model.dtype: bfloat16")
