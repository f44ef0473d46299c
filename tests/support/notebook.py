"""A tracker that writes to a file. It loads no library, so a test can publish many times."""

import json
import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from ckpteval.trackers.base import Target, Tracker, TrainingRun


class Notebook(Tracker):
    TITLE: ClassVar[str] = "Notebook"

    book: str = "book"
    refuses: tuple[str, ...] = ()

    def target(self, training, folder):
        return Target({"book": self.book}, {}, self.book)

    def secrets(self):
        return ["open sesame"]

    def connect(self, folder):
        return self

    def open(self, training, target, run_id, *, known):
        with open("opened", "a") as opened:
            print(os.getpid(), file=opened)
        while Path("hang").exists():
            time.sleep(0.02)
        if training.name in self.refuses:
            raise PermissionError("open sesame is the wrong password")
        return Entry(self.book, training, run_id)

    def read(self):
        path = Path(f"{self.book}.jsonl")
        return list(map(json.loads, path.read_text().splitlines())) if path.exists() else []


@dataclass
class Entry:
    book: str
    training: TrainingRun
    run_id: str

    def log(self, points):
        with open(f"{self.book}.jsonl", "a") as book:
            for point in points:
                run = {"id": self.run_id, "run": self.training.name}
                print(json.dumps(run | point._asdict()), file=book)

    def close(self):
        summary = {"best": self.training.best, "arguments": self.training.arguments}
        Path(f"{self.book}-summary.json").write_text(json.dumps(summary))
