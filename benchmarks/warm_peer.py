"""Times each task of the sweep in one warm lm_eval process, at its best batch size.

Usage: python warm_peer.py CHECKPOINT TASK_FOLDER DEVICE DTYPE OUT.json
"""

import json
import sys
import time
from pathlib import Path

import lm_eval
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

from workload import COMPARED, WINDOW


def main(checkpoint, folder, device, dtype, out):
    model = HFLM(pretrained=checkpoint, dtype=dtype, max_length=WINDOW, device=device)
    manager = TaskManager(include_path=folder, include_defaults=False)

    def seconds(task, batch_size, limit=None):
        model.batch_size_per_gpu = batch_size
        started = time.perf_counter()
        lm_eval.simple_evaluate(
            model, tasks=[f"sweep_{task}"], task_manager=manager, bootstrap_iters=0, limit=limit
        )
        return time.perf_counter() - started

    seconds("arc", 4, limit=2)
    sizes = (1, 4, 16) if device == "cpu" else (4, 16, 64)
    best = {task: min((seconds(task, size), size) for size in sizes) for task in COMPARED}
    Path(out).write_text(json.dumps(best))


if __name__ == "__main__":
    main(*sys.argv[1:])
