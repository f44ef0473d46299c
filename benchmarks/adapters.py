"""Sixteen LoRA adapters on one base, against the same models merged. See docs/performance.md."""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import peft
import torch
import transformers

from measure import Verdicts, ckpteval, describe_machine, measure, read_metrics, write_config

ADAPTERS = 16


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    name = parser.parse_args().model
    print(describe_machine())
    with tempfile.TemporaryDirectory(prefix="ckpteval-adapters-") as scratch:
        folder = Path(scratch)
        save_models(name, folder)
        (folder / "text.jsonl").write_text(json.dumps({"text": "The cat sat on the mat. " * 10}))
        tasks, seconds = {"text": {"type": "perplexity", "data": "text.jsonl"}}, {}
        for kind in ("adapters", "merged"):
            source = {"path": f"runs/{kind}", "model": {"base": name}}
            config = write_config(folder, kind, checkpoints=[source], tasks=tasks)
            seconds[kind] = measure(ckpteval("run", config, "--cores", "1"), folder).seconds
        logs = "".join(log.read_text() for log in folder.glob("adapters/.ckpteval/logs/*.log"))
        ours, merged = (read_metrics(folder / kind) for kind in seconds)
    loads = logs.count("loading the base model")
    detail = "{adapters:.1f} s; merged into whole models, {merged:.1f} s".format(**seconds)
    Verdicts().at_most(f"loads of the base for {ADAPTERS} adapters", loads, 1, detail)
    losses = [
        (ours[step, "text", "loss"], merged[step, "text", "loss"]) for step in range(ADAPTERS)
    ]
    print(f"largest difference in loss: {max(abs(a - b) for a, b in losses):.1e}")
    return int(loads != 1 or any(abs(a - b) > 1e-3 for a, b in losses))


def save_models(name, folder):
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    for step in range(ADAPTERS):
        base = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        model = peft.get_peft_model(base, peft.LoraConfig(lora_alpha=1, init_lora_weights=False))
        model.save_pretrained(
            folder / f"runs/adapters/checkpoint-{step}", save_embedding_layers=False
        )
        model.merge_and_unload().save_pretrained(folder / f"runs/merged/checkpoint-{step}")


if __name__ == "__main__":
    sys.exit(main())
