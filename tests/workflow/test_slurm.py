"""The literal command, on a real Slurm."""

import pytest

from support.models import reference_loss, save_model, text_task
from support.project import probe_task

pytestmark = [pytest.mark.slurm, pytest.mark.xdist_group("cluster")]

RUN = 'lr=1e-3,bs={8} it\'s "é"'

# Each of the two jobs waits for the other, which shows that they hold their GPUs at one time.
MEET = "while len(Path('calls.jsonl').read_text().splitlines()) < 2: time.sleep(0.1)"


@pytest.mark.unforked
def test_profile_slurm(cluster):
    def add(step):
        return reference_loss(save_model(cluster.root / f"runs/{RUN}/checkpoint-{step}", seed=step))

    expected = {step: add(step) for step in (1, 2)}
    cluster.write("hook-all.py", MEET)
    cluster.configure(
        tasks={"text": text_task(cluster), "probe": probe_task()},
        resources={
            "gpu_model": "fake",
            "slurm_partition": "low",
            "mem_mb": 3000,
            "runtime": "10m",
            "threads": 1,
        },
    )

    cluster.command("snakemake", "--profile", "slurm")
    assert cluster.values("text", "loss") == pytest.approx(expected)
    assert {row["run"] for row in cluster.table("metrics")} == {RUN}
    assert cluster.new_calls("CUDA_VISIBLE_DEVICES") == ["0", "1"]
    assert len(cluster.slurm_jobs()) == 2
    for asked in ("Partition=low", "TimeLimit=00:10:00", "MinMemoryNode=3000M", "gpu:fake:1"):
        assert asked in cluster.slurm_jobs()[0]

    cluster.command("snakemake", "--profile", "slurm")
    assert len(cluster.slurm_jobs()) == 2

    expected[3] = add(3)
    cluster.command("snakemake", "--profile", "slurm")
    assert cluster.new_calls() == [3]
    assert len(cluster.slurm_jobs()) == 3
    assert cluster.values("text", "loss") == pytest.approx(expected)
