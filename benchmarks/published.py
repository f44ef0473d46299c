"""Checks that the pipeline reproduces pythia-70m's published LAMBADA and ARC-Easy figures."""

import argparse
import math
import sys
import tempfile
from pathlib import Path

from measure import ckpteval, measure, read_metrics, write_config
from workload import ARC_PROMPT, LAMBADA_PROMPT, LAMBADA_TARGET, save_checkpoints

# The figure and how far from it a result may be. docs/tasks.md gives the sources.
PUBLISHED = {
    ("lambada", "acc"): (0.2272, 0.002),
    ("lambada", "target_perplexity"): (130.96, 0.005 * 130.96),
    ("arc_easy", "acc"): (0.3737, math.sqrt(0.3737 * (1 - 0.3737) / 2376)),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder of evaluation sets")
    data = parser.parse_args().data.resolve()
    tasks = {
        "lambada": {
            "type": "completion",
            "data": str(data / "lambada/test.jsonl"),
            "prompt": LAMBADA_PROMPT,
            "target": LAMBADA_TARGET,
        },
        "arc_easy": {
            "type": "multiple_choice",
            "data": str(data / "arc_easy/test.jsonl"),
            "prompt": ARC_PROMPT,
            "choices": "choices",
            "answer": "gold",
        },
    }
    with tempfile.TemporaryDirectory(prefix="ckpteval-published-") as name:
        folder = Path(name)
        save_checkpoints("EleutherAI/pythia-70m", folder / "pythia", 1)
        source = {"path": str(folder / "pythia"), "model": {"dtype": "float32"}}
        measure(
            ckpteval("run", write_config(folder, "out", checkpoints=[source], tasks=tasks)), folder
        )
        ours = read_metrics(folder / "out")
    wrong = False
    for (task, metric), (figure, allowed) in PUBLISHED.items():
        value = ours[1, task, metric]
        wrong |= not abs(value - figure) <= allowed
        print(f"{task}/{metric}: {value:.5f}; published: {figure} ± {allowed:.4f}")
    return int(wrong)


if __name__ == "__main__":
    sys.exit(main())
