"""Makes a project in the working directory, with checkpoints that the first release misread.

`format-1` was made with that release and its tests on PYTHONPATH. Never change it.
"""

import shutil
from pathlib import Path

import peft
import torch
import torch.distributed.checkpoint as dcp
import transformers

from support.inprocess import evaluate
from support.models import tiny_model, tiny_tokenizer
from support.project import Project, one_number

TASKS = """\
def weight(ctx):
    return {"w": ctx.state_dict["w"].item() * ctx.run_args.get("factor", 1)}


def files(ctx):
    return {"n": len(list(ctx.checkpoint.rglob("scaler.json")))}
"""
WEIGHTS = {
    "thousands": {"step_1k.pt": 1, "step_2k.pt": 2, "step_3k.pt": 3},
    "score": {"model_epoch_1_acc_91.pt": 1, "model_epoch_2_acc_89.pt": 2},
    "before": {"ckpt_100_epoch_1.pt": 1, "ckpt_200_epoch_2.pt": 2},
    "ema": {"step=1.ckpt": 1, "step=1-EMA.ckpt": -1, "step=2.ckpt": 2, "step=2-EMA.ckpt": -2},
    "right": {"resnet_50_epoch1.pt": 1, "resnet_50_epoch2.pt": 2, "resnet_50_epoch3.pt": 3},
    "right2": {"vit_16_100.pt": 1, "vit_16_200.pt": 2},
}
DELETED = ["thousands/step_3k.pt", "ema/step=2*", "right/*epoch3.pt"]


def save_adapter(folder, **settings):
    base = transformers.AutoModelForCausalLM.from_pretrained("base")
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["v_proj"], **settings))
    for weight in model.parameters():
        weight.data += weight.requires_grad * torch.randn_like(weight)
    model.save_pretrained(folder)
    Path(folder, "README.md").unlink()


project = Project(Path.cwd())
Path("probe.py").write_text(TASKS)
for run, files in WEIGHTS.items():
    for name, value in files.items():
        torch.save({"w": torch.tensor([value])}, project.write(f"plain/{run}/{name}", ""))
dcp.save({"model": {"w": torch.ones(1)}}, checkpoint_id="plain/sharded/step=1.ckpt")
torch.save({"hyper_parameters": {"factor": 5}}, "plain/sharded/step=1.ckpt/meta.pt")
for step, name in enumerate(["scaler.json", "pooling/config.json", "pytorch_model_fsdp.bin"], 1):
    project.write(f"own/files/checkpoint-{step}/model.safetensors", one_number(step))
    project.write(f"own/files/checkpoint-{step}/{name}", "{}")

tiny_model(hidden_size=8, intermediate_size=8, num_hidden_layers=1).save_pretrained("base")
tiny_tokenizer().save_pretrained("base")
for step in (1, 2):
    save_adapter(f"lora/olora/checkpoint-{step}", init_lora_weights="olora")
    save_adapter(f"both/both/checkpoint-{step}")
    shutil.copytree("base", f"both/both/checkpoint-{step}", dirs_exist_ok=True)
save_adapter("ends/ends/checkpoint-1")
project.write("ends/ends/checkpoint-1/generation_config.json", '{"eos_token_id": [1, 7]}')
project.write_rows("rows.jsonl", [{"q": "The cat sat on the", "a": "mat"}])

ask = {"data": "rows.jsonl", "prompt": "q", "target": "a"}
tasks = {
    "weight": {"type": "python", "function": "probe.py:weight"},
    "files": {"type": "python", "function": "probe.py:files"},
    "answer": {"type": "completion", **ask},
    "write": {"type": "generation", "max_new_tokens": 2, **ask},
}
sources = []
for path, names in {
    "plain": "weight",
    "own": "files",
    "both": "answer",
    "ends": ["answer", "write"],
    "lora": "answer",
}.items():
    sources.append({"path": path, "settle": 0, "tasks": names})
    project.configure(checkpoints=sources, tasks=tasks)
    evaluate()
for pattern in DELETED:
    for file in Path("plain").glob(pattern):
        file.unlink()
shutil.rmtree("both/both/checkpoint-2")
evaluate()
shutil.rmtree("results/.ckpteval")
for name in ("report.html", "summary.csv", "best.csv", "leaderboard.csv", "runs.csv"):
    Path("results", name).unlink(missing_ok=True)
