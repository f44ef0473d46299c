"""Noticing runs that look like the jobs of one resumed training, to suggest `run`."""

import json
import os
import re
from collections.abc import Iterator
from itertools import pairwise

from ckpteval.checkpoints.catalog import Catalog, Run
from ckpteval.core.errors import some_of
from ckpteval.formats.arguments import flattened
from ckpteval.layouts.naming import seed_in

# A sweep changes these arguments, and a resume keeps them.
_KEPT_BY_A_RESUME = re.compile(r"(^|\.)(seed|lr|learning_rate|weight_decay)$")


def resumed_runs(catalog: Catalog) -> Iterator[str]:
    """Yield a note for each series of runs in which every one continues the one before."""
    runs = (run for run in catalog.runs.values() if not run.is_reference and not run.average_of)
    jobs = (_Job(run) for run in runs if run.sources and not any(s.run for s in run.sources))
    series: list[list[_Job]] = []
    for job in sorted((job for job in jobs if job.steps), key=lambda j: (j.began, j.steps[0])):
        if able := [each for each in series if job.continues(each[-1])]:
            max(able, key=lambda each: (job.is_named_after(each[-1]), each[-1].ended)).append(job)
        else:
            series.append([job])
    for first, *others in (each for each in series if len(each) > 1):
        # Under the first job's name, the run keeps the results that it has.
        prefix = first.run.sources[0].name
        name = first.run.name.removeprefix(f"{prefix}/") if prefix else first.run.name
        yield (
            f"{some_of(job.run.name for job in (first, *others))} look like one run that was "
            f"resumed; if so, give a source that finds only these `run: {json.dumps(name)}`"
        )


class _Job:
    def __init__(self, run: Run) -> None:
        saved = (c for c in run.checkpoints.values() if c.record.versions and not c.is_start)
        own = [each for each in saved if not each.superseded]
        times = [each.record.version.saved_at for each in own]
        self.run, self.steps = run, [each.step for each in own]
        self.began, self.ended = min(times, default=0), max(times, default=0)
        self.interval = min((b - a for a, b in pairwise(self.steps)), default=0)
        arguments = flattened(run.arguments).items()
        self.setting = (
            own[0].inputs.get("config") if own else None,
            seed_in(run.name),
            {name: value for name, value in arguments if _KEPT_BY_A_RESUME.search(name)},
        )
        self.batch = {name: value for name, value in arguments if "batch" in name}
        self.stem = re.sub(r"\d+", "", os.path.normpath(run.folder))

    def continues(self, earlier: "_Job") -> bool:
        first = self.steps[0]
        if self.began < earlier.ended or first <= max(earlier.steps[0], self.interval):
            return False
        # Rotation can leave a gap, and a resume can change the batch size. Only names then tell.
        adjoins = first <= earlier.steps[-1] + max(self.interval, earlier.interval)
        is_likely = self.is_named_after(earlier) or (adjoins and self.batch == earlier.batch)
        return is_likely and self.setting == earlier.setting

    def is_named_after(self, earlier: "_Job") -> bool:
        return self.stem.startswith(earlier.stem)
