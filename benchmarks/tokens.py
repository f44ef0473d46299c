"""What a large token file adds to a run that has nothing to do, against a task with no data."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import transformers

from measure import ckpteval, measure, write_config

BLOCK = 1 << 24
VOCABULARY = 1000


def write_ids(path, gigabytes):
    block = np.random.default_rng(0).integers(0, VOCABULARY, BLOCK // 2, dtype=np.uint16).tobytes()
    with path.open("wb") as file:
        for _ in range(max(1, round(gigabytes * 1e9 / BLOCK))):
            file.write(block)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=4)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_ids(folder / "val.bin", options.gigabytes)
        sizes = {"vocab_size": VOCABULARY, "n_embd": 16, "n_layer": 1, "n_head": 1}
        config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
        transformers.GPT2LMHeadModel(config).save_pretrained(folder / "runs/a/checkpoint-1")
        without = {"trainer": {"type": "logged"}}
        data = {"tokens": "val.bin", "dtype": "uint16"}
        ids = {"type": "perplexity", "data": data, "max_length": 1024, "limit": 100}
        commands = {
            case: ckpteval("run", write_config(folder, case, checkpoints="runs", tasks=tasks))
            for case, tasks in {"without": without, "with": without | {"ids": ids}}.items()
        }
        rounds = [
            {case: measure(command, folder) for case, command in commands.items()}
            for _ in range(1 + options.repeats)
        ]
    idle = {case: min((r[case] for r in rounds[1:]), key=lambda m: m.seconds) for case in commands}
    for case, each in idle.items():
        print(f"idle rerun {case} the file: {each.seconds:.2f} s, {each.peak_mb:.0f} MB")
    seconds = idle["with"].seconds - idle["without"].seconds
    memory = idle["with"].peak_mb - idle["without"].peak_mb
    print(f"the file adds {seconds:.2f} s (target: under 5) and {memory:.0f} MB (under 200)")


if __name__ == "__main__":
    main()
