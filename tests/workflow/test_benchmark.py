"""The sweep benchmark runs to its end. Its times are not looked at."""

import sys

import pytest

import shapes
from support.models import tiny_model
from support.project import ROOT


@pytest.mark.slow
@pytest.mark.parametrize("options", [(), ("--direct",)], ids=["snakemake", "direct"])
def test_the_sweep_agrees_with_plain_transformers(project, shared_data, options):
    tokenizer = shapes.trained_tokenizer(shared_data, 32_000)  # so that prompts fit the window
    for part in (tiny_model(max_position_embeddings=1024, vocab_size=32_000), tokenizer):
        part.save_pretrained("tiny")
    sweep = (sys.executable, ROOT / "benchmarks/sweep.py", "--data", shared_data, *options)
    done = project.command(*sweep, "--model", "tiny", "--checkpoints", "1", "--peer", "plain")
    assert "Every score agrees" in done.stdout
