"""Saying how far the jobs are, from the files that they write anyway."""

import threading
import time
from collections.abc import Sequence

from ckpteval.controller.display import say
from ckpteval.core.records import Member, Pack
from ckpteval.core.store import Store

_EVERY = 10.0
_MOST_SHOWN = 4


class Progress:
    def __init__(self, store: Store, packs: Sequence[Pack]) -> None:
        self._store, self._packs = store, packs
        self._stopped = threading.Event()

    def start(self) -> None:
        threading.Thread(target=self._report, daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def line(self) -> str:
        members = [(pack, member) for pack in self._packs for member in pack.members]
        finished, running = 0, []
        for pack in self._packs:
            if self._store.receipt(pack):
                finished += len(pack.members)
            elif self._store.job_lock(pack.id).holder() is not None:
                finished += sum(self._has_results_of(pack, member) for member in pack.members)
                for member in pack.members:
                    doing = self._store.checkpoint_lock(member.run, member.step).holder()
                    running += [] if doing is None else [f"{member.run}@{member.step} {doing}"]
        now = ", ".join(running[:_MOST_SHOWN]) or "waiting for jobs to start"
        return f"{finished:,} of {len(members):,} checkpoints evaluated; {now}"

    def _has_results_of(self, pack: Pack, member: Member) -> bool:
        results = self._store.results(member.run, member.step)
        made = {result.task_key for result in results if result.provenance.job == pack.id}
        return made >= {pack.tasks[name].key for name in member.tasks}

    def _report(self) -> None:
        last = ""
        while self._packs and not self._stopped.wait(_EVERY):
            if (line := self.line()) != last:
                say(f"[{time.strftime('%H:%M:%S')}] {line}")
                last = line
