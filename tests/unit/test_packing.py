import pytest

from ckpteval.planning.machine import Machine
from support.inprocess import evaluate, open_session


def plan(project, machine, steps=10, **resources):
    for step in range(1, steps + 1):
        if not (project.root / f"runs/a/checkpoint-{step}").exists():
            project.save(step)
    project.configure(resources=resources)
    session = open_session(machine, read_only=True)
    return session.plan(session.statuses)


def steps_of(packs):
    return [[member.step for member in pack.checkpoints] for pack in packs]


def test_every_slot_starts_on_the_newest(project):
    packs = plan(project, Machine(1, cluster_jobs=4))
    assert steps_of(packs) == [[10, 6, 2], [9, 5, 1], [8, 4], [7, 3]]


def test_a_fixed_size_is_never_exceeded(project):
    for jobs in (1, 2, 3, 8):
        packs = steps_of(plan(project, Machine(1, cluster_jobs=jobs), checkpoints_per_job=3))
        assert (len(packs), max(map(len, packs))) == (4, 3)
        assert sorted(step for pack in packs for step in pack) == list(range(1, 11))


def test_packs_fit_the_time_limit_once_it_is_known_how_long_they_take(project):
    cluster = Machine(1, cluster_jobs=1)
    assert max(map(len, steps_of(plan(project, cluster, runtime=15)))) == 2
    evaluate()
    assert len(plan(project, cluster, steps=20, runtime=15)) == 1
    for result in project.output.rglob("result.json"):
        result.write_text(result.read_text().replace('"seconds": 0.', '"seconds": 180.'))
    assert max(map(len, steps_of(plan(project, cluster, steps=20, runtime=15)))) == 3


@pytest.mark.parametrize(
    ("machine", "resources", "threads"),
    [
        (Machine(1), {}, [1]),
        (Machine(2, memory=1 << 34), {}, [1, 1]),
        (Machine(2, memory=1 << 31), {}, [2]),
        (Machine(18, memory=1 << 34), {}, [4] * 4),
        (Machine(4), {"threads": 1}, [1] * 4),
        (Machine(4, gpus=list("0123")), {}, [1] * 4),
        (Machine(16, gpus=list("0123")), {"gpu": 2}, [8] * 2),
    ],
)
def test_local_jobs_share_the_machine(project, machine, resources, threads):
    assert [pack.resources.threads for pack in plan(project, machine, **resources)] == threads
