"""A judge's replies, stored so that no prompt is ever sent twice."""

import json
import os
import threading
import uuid
from collections.abc import Iterable, Mapping
from pathlib import Path

from ckpteval.core import files
from ckpteval.core.digest import digest


class Replies:
    """The folder of one judge. Each process appends to a file of its own, a line for each reply."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._file, self._mutex = folder / f"{uuid.uuid4().hex}.jsonl", threading.Lock()
        self._by_prompt: dict[str, str] = {}
        files.refresh(folder)
        for name in files.names_in(folder):
            for line in files.read_whole(folder / name).splitlines():
                try:
                    stored = json.loads(line)
                    self._by_prompt[stored["prompt"]] = stored["reply"]
                except (ValueError, LookupError, TypeError):
                    continue  # a kill has cut the line short

    def __len__(self) -> int:
        return len(self._by_prompt)

    def get(self, prompt: str) -> str | None:
        return self._by_prompt.get(digest(prompt))

    def missing(self, prompts: Iterable[str]) -> list[str]:
        """List the prompts that have no reply yet, each once."""
        return [each for each in dict.fromkeys(prompts) if digest(each) not in self._by_prompt]

    def add(self, replies: Mapping[str, str]) -> None:
        """Store these replies by their prompts. Several threads may call this."""
        new = {digest(prompt): reply for prompt, reply in replies.items()}
        lines = "".join(json.dumps({"prompt": k, "reply": v}) + "\n" for k, v in new.items())
        with self._mutex:
            self.folder.mkdir(parents=True, exist_ok=True)
            with self._file.open("a") as file:
                file.write(lines)
                file.flush()
                os.fsync(file.fileno())
            self._by_prompt |= new
