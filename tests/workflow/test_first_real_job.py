"""A downloaded model in bfloat16, on Slurm, in a job that has no network."""

import pytest
import torch
import transformers

from support.models import SENTENCES, hub_model, text_task

pytestmark = [pytest.mark.slow, pytest.mark.slurm]

NO_NETWORK = """
def refuse(event, given):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.sendto"):
        open("reached-out", "a").write(f"{given}\\n")
        raise OSError(101, "Network is unreachable")
sys.addaudithook(refuse)
"""


def test_smollm2_in_bfloat16(cluster):
    source = hub_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)
    rows = [torch.tensor([[tokenizer.bos_token_id, *tokenizer.encode(s)]]) for s in SENTENCES]
    expected = {}
    for step in (1, 2):
        for part in (model, tokenizer):
            part.save_pretrained(cluster.root / f"runs/a/checkpoint-{step}")
        with torch.no_grad():
            total = sum(model(ids, labels=ids).loss.item() * (ids.shape[1] - 1) for ids in rows)
            expected[step] = total / sum(ids.shape[1] - 1 for ids in rows)
            model.model.norm.weight *= 0.75
    capitals = {"France": "Paris", "Italy": "Rome", "Japan": "Tokyo"}
    cluster.write_rows("capitals.jsonl", [{"land": k, "city": v} for k, v in capitals.items()])
    asked = {"data": "capitals.jsonl", "prompt": "Q: What is the capital of {{ land }}?\nA: It is"}
    choices = {"choices": list(capitals.values()), "answer": "city"}
    cluster.configure(
        checkpoints=[{"path": "runs", "model": {"dtype": "bfloat16"}}],
        tasks={
            "text": text_task(cluster),
            "choose": {"type": "multiple_choice", **asked, **choices},
            "write": {"type": "generation", **asked, "target": "{{ city }}", "max_new_tokens": 4},
        },
        resources={"checkpoints_per_job": 2, "threads": 1},
    )
    cluster.in_workers(NO_NETWORK)
    del cluster.environment["HF_HUB_OFFLINE"]  # the job must not even try

    text = cluster.command("snakemake", "--profile", "slurm").stdout

    assert [row["state"] for row in cluster.table("status")] == ["done"] * 6
    assert cluster.values("text", "loss") == pytest.approx(expected, rel=0.02)
    assert cluster.values("choose", "acc") == {1: 1, 2: 1}
    assert (cluster.output / "a/eval-results-1/metrics.json").read_text().count("bfloat16")
    assert cluster.logs().count("matched") >= 2
    assert "not using" not in cluster.logs()
    assert not (cluster.root / "reached-out").exists()
    assert ("computed on the CPU" in text) == (not torch.cuda.is_available())
