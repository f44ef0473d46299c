"""The tiny model, saved as each trainer saves it: by the real library wherever it runs on a CPU.

Each saver writes step 1 and then step 2 of one run, and returns the paths of the second save in the
order in which they were written. As a program, this is one rank of a distributed save.
"""

import argparse
import json
import os
import sys
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import save_file

from support.models import tiny_model, train
from support.ranks import run_on_two_ranks

STEPS = (1, 2)


class Wrapper(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model


def optimizer_of(model):
    """One that has state, and has changed no weight."""
    optimizer = torch.optim.Adam(model.parameters(), lr=0)
    for weight in model.parameters():
        weight.grad = torch.ones_like(weight)
    optimizer.step()
    return optimizer


def by_time(*paths):
    files = [f for path in paths for f in (path, *path.rglob("*")) if f.is_file()]
    return sorted(files, key=lambda file: file.stat().st_mtime_ns)


def with_last(files, name):
    """Files that are written within one tick of the clock have the same time."""
    return sorted(files, key=lambda file: file.name == name)


def trainer(run):
    train(run, steps=2, save_steps=1, learning_rate=0)
    return with_last(by_time(run / "checkpoint-2"), "trainer_state.json")


def adapter(run):
    import peft

    tiny_model().save_pretrained(run.parent.parent / "base")
    config = peft.LoraConfig(r=2, target_modules=["q_proj"])
    model = peft.get_peft_model(tiny_model(), config)
    config.base_model_name_or_path = "base"
    for step in STEPS:
        model.save_pretrained(run / f"checkpoint-{step}", save_embedding_layers=False)
    return with_last(by_time(run / "checkpoint-2"), "adapter_config.json")


def lightning(run, strategy="auto", **checkpointing):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self, width=32, data=Path("some/where")):
            super().__init__()
            self.save_hyperparameters()
            self.model = tiny_model()

        def configure_model(self):
            """The strategies that shard require this hook."""

        def training_step(self, ids):
            self.log("score", 10.0 + self.global_step)
            return self.model(input_ids=ids, labels=ids).loss

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), lr=0)

    saver = lightning.pytorch.callbacks.ModelCheckpoint(
        run / "checkpoints", monitor="score", save_top_k=5, **checkpointing
    )
    lightning.Trainer(
        max_epochs=2,
        accelerator="cpu",
        strategy=strategy,
        callbacks=[saver],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(Module(), torch.utils.data.DataLoader(torch.tensor([[3, 4, 5]])))
    return [run / "checkpoints/epoch=1-step=2.ckpt"]


def lightning_sharded(run, **checkpointing):
    """FSDP needs a GPU. This strategy runs on a CPU, and writes the same files."""
    from lightning.pytorch.strategies import ModelParallelStrategy

    with mock.patch.dict(os.environ, MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo"):
        try:
            (folder,) = lightning(run, ModelParallelStrategy(), **checkpointing)
        finally:
            if torch.distributed.is_initialized():
                torch.distributed.destroy_process_group()
    return with_last(with_last(by_time(folder), ".metadata"), "meta.pt")


def accelerate(run):
    from accelerate import Accelerator
    from accelerate.utils import ProjectConfiguration

    naming = ProjectConfiguration(str(run), automatic_checkpoint_naming=True, iteration=1)
    accelerator = Accelerator(cpu=True, project_config=naming)
    model = tiny_model()
    accelerator.prepare(model, optimizer_of(model))
    for _ in STEPS:
        accelerator.save_state()
    return with_last(by_time(run / "checkpoints/checkpoint_2"), "random_states_0.pkl")


def one_file(name, content=lambda model, step: model.state_dict(), **options):
    def save(run):
        for step in STEPS:
            path = run / name.format(step)
            path.parent.mkdir(parents=True, exist_ok=True)
            if name.endswith(".safetensors"):
                save_file(content(tiny_model(), step), path)
            else:
                torch.save(content(tiny_model(), step), path, **options)
        return [path]

    return save


def with_everything(model, step):
    return {
        "model_state_dict": {f"_orig_mod.{k}": v for k, v in model.state_dict().items()},
        "optimizer_state_dict": optimizer_of(model).state_dict(),
        "config": argparse.Namespace(width=32, hub_token="a-secret"),
        "metrics": {"Loss": 1 / step},
    }


def doc_to_lora(run):
    files = trainer(run)
    for folder in run.glob("checkpoint-*"):
        extras = {"base_model_name_or_path": "x", "hypernet_config": argparse.Namespace(r=8)}
        torch.save(extras | tiny_model().state_dict(), folder / "pytorch_model.bin")
        for name in ("model.safetensors", "config.json", "generation_config.json"):
            (folder / name).unlink()
    return [folder.with_name("checkpoint-2") / "pytorch_model.bin", *filter(Path.exists, files)]


def valle(suffix):
    def save(run):
        for step in STEPS:
            model, folder = tiny_model(), run / "ckpt/ar" / str(step)
            folder.mkdir(parents=True)
            stats = {"global_step": step, "tokens_processed": 100 * step}
            if suffix == "sft":
                save_file(model.state_dict(), folder / "state.sft", {"stats": json.dumps(stats)})
            else:
                torch.save({"module": model.state_dict(), "stats": stats}, folder / "state.pth")
            torch.save(optimizer_of(model).state_dict(), folder / "optimizer.pth")
            (folder.parent / "latest").write_text(str(step))
        return [folder / f"state.{suffix}", folder / "optimizer.pth", folder.parent / "latest"]

    return save


def on_two_ranks(kind):
    def save(run):
        run_on_two_ranks("-m", "support.savers", kind, run)
        if kind == "dcp":
            return with_last(by_time(run / "step_2"), ".metadata")
        return [*by_time(run / "global_step2"), run / "latest"]

    return save


def save_as_dcp_rank(run):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict
    from torch.distributed.fsdp import fully_shard

    torch.distributed.init_process_group("gloo")
    model = fully_shard(tiny_model(), mesh=torch.distributed.init_device_mesh("cpu", (2,)))
    weights, state = get_state_dict(model, optimizer_of(model))
    for step in STEPS:
        saved = {"app": {"model": weights, "optim": state, "step": step}}
        dcp.save(saved, checkpoint_id=f"{run}/step_{step}")


def save_as_deepspeed_rank(run, stage):
    import deepspeed
    from deepspeed.comm import torch as backend

    backend.build_shm_op = lambda: None  # a speed-up that would first have to be compiled
    deepspeed.init_distributed("gloo")
    model = tiny_model()
    model.model.norm.weight.requires_grad = False
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    groups = [{"params": trained[:3]}, {"params": trained[3:]}]
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": stage}}
    optimizer = torch.optim.Adam(groups, lr=0)
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
    for _ in STEPS:
        ids = torch.tensor([[3, 4, 5]])
        engine.backward(engine(input_ids=ids, labels=ids).loss)
        engine.step()
        engine.save_checkpoint(run)


SAVERS = {
    "trainer": trainer,
    "doc-to-lora": doc_to_lora,
    "peft": adapter,
    "lightning": lightning,
    "lightning sharded": lightning_sharded,
    "accelerate": accelerate,
    "dcp": on_two_ranks("dcp"),
    "epoch files": one_file("CLIP_epoch_{}.pt", with_everything),
    "step folders": one_file("checkpoints/it_{}/hypermod.pt"),
    "safetensors": one_file("model-step{}.safetensors"),
    "bin": one_file("weights_{}.bin", pickle_protocol=4),
    "legacy": one_file("net_{}.pth", with_everything, _use_new_zipfile_serialization=False),
    "whole module": one_file("module_{}.pt", lambda model, step: Wrapper(model)),
    "vall-e sft": valle("sft"),
    "vall-e pth": valle("pth"),
    **{f"zero{stage}": on_two_ranks(f"zero{stage}") for stage in (1, 2, 3)},
}

if __name__ == "__main__":
    if sys.argv[1] == "dcp":
        save_as_dcp_rank(sys.argv[2])
    else:
        save_as_deepspeed_rank(sys.argv[2], int(sys.argv[1][-1]))
    torch.distributed.destroy_process_group()
