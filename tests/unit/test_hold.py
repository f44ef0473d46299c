import contextlib
import errno
import os
import shutil
import threading
import time

import pytest
import torch

from ckpteval.checkpoints import held_copies, hold
from support.inprocess import evaluate, open_session, run_jobs
from support.models import reference_loss, save_model, text_task, tiny_model, tiny_tokenizer
from support.project import one_number, probe_task, snapshot


def delete_runs(project):
    return lambda: shutil.rmtree(project.root / "runs")


@pytest.fixture
def no_links(monkeypatch):
    """As when the output is on another file system."""

    def refuse(*_):
        raise OSError(errno.EXDEV, os.strerror(errno.EXDEV))

    monkeypatch.setattr(os, "link", refuse)


def test_what_is_held_and_how(project, trained):
    project.write("runs/a/args.yaml", "lr: 1")
    project.write("runs/a/checkpoint-6/pooling/config.json", "{}")
    project.write("runs/a/checkpoint-6/global_step6/optim_states.pt", "large")
    project.configure(checkpoints=[{"path": "runs", "select": {"latest": 1}}])
    before = snapshot(trained)
    open_session().close()
    held = set(project.held())
    assert {
        "a/args.yaml",
        "a/checkpoint-6/config.json",
        "a/checkpoint-6/pooling/config.json",
    } <= held
    assert not [name for name in held if "optim" in name or "rng" in name or "checkpoint-4" in name]
    weights = project.output / ".ckpteval/hold/a/checkpoint-6/model.safetensors"
    assert weights.samefile(trained / "checkpoint-6/model.safetensors")
    assert snapshot(trained) == before


def test_the_trainers_second_copy_of_the_weights_is_not_held(project, trained):
    """Under FSDP, Accelerate writes this file for resuming."""
    for step in (2, 4, 6):
        state = tiny_model().state_dict()
        torch.save(state, trained / f"checkpoint-{step}/pytorch_model_fsdp.bin")
    (trained / "checkpoint-4/model.safetensors").unlink()
    project.configure()
    open_session().close()
    assert [name for name in project.held() if name.endswith((".bin", ".safetensors"))] == [
        "a/checkpoint-2/model.safetensors",
        "a/checkpoint-4/pytorch_model_fsdp.bin",
        "a/checkpoint-6/model.safetensors",
    ]


@pytest.mark.parametrize(
    "name",
    [
        *("scaler.json", "scaler.pkl", "scaler.pt", "sampler.yaml", "optimizer_config.json"),
        *("scheduler/scheduler_config.json", "1_Pooling/deep/config.json"),
    ],
)
def test_a_models_own_files_are_held_and_hashed(project, name):
    project.save(1)
    project.write(
        "own.py", f"def f(ctx):\n    return {{'n': int((ctx.checkpoint / '{name}').read_text())}}"
    )
    project.configure(tasks={"t": {"type": "python", "function": "own.py:f"}})
    project.write(f"runs/a/checkpoint-1/{name}", "3")
    evaluate()
    assert project.values("t", "n") == {1: 3}
    project.write(f"runs/a/checkpoint-1/{name}", "44")
    evaluate(before_jobs=delete_runs(project))
    assert project.values("t", "n") == {1: 44}


def test_a_checkpoint_that_is_deleted_file_by_file_keeps_its_results(project):
    folder = project.save(1)
    for name in ("optimizer.pt", "scaler.pt", "extra/a.json", "extra/b.json"):
        project.write(f"runs/a/checkpoint-1/{name}", "1")
    for path in folder.iterdir():
        os.utime(path, (time.time() - 60,) * 2)
    project.save(2)
    project.configure()
    evaluate()
    assert project.new_calls() == [1, 2]
    for name in ("optimizer.pt", "extra/a.json"):
        (folder / name).unlink()
        evaluate()
    assert (project.new_calls(), project.values()) == ([], {1: 1, 2: 2})


@pytest.mark.parametrize("name", ["resnet152.pt", "ckpt.pt", "net15x2/latest.pt"])
def test_each_rewrite_of_one_file_is_held_apart(project, name):
    project.write("own.py", "def f(ctx):\n    return {'w': ctx.state_dict['w'].item()}")
    project.configure(checkpoints=["runs"], tasks={"t": {"type": "python", "function": "own.py:f"}})
    for step in (1, 2, 5, 15):
        saved = {"step": step, "model": {"w": torch.tensor([step])}}
        torch.save(saved, project.write(f"runs/a/{name}", ""))
        open_session().close()
    evaluate()
    assert project.values("t", "w") == {1: 1, 2: 2, 5: 5, 15: 15}


@pytest.mark.parametrize("settings", [{}, {"mode": "copy"}, {"dir": "other-disk"}])
@pytest.mark.parametrize("same_run", [True, False])
def test_a_whole_run_may_be_deleted_once_it_is_held(project, settings, same_run):
    model = save_model(project.root / "runs/a/checkpoint-1", tokenizer=False)
    tiny_tokenizer().save_pretrained(project.root / "runs/a")
    project.write("runs/a/args.yaml", "lr: 3")
    project.write(
        "own.py",
        "def f(ctx):\n"
        "    return {'n': ctx.run_args['lr'] * len((ctx.run_dir / 'args.yaml').read_text())}",
    )
    project.configure(
        tasks={"text": text_task(project), "own": {"type": "python", "function": "own.py:f"}},
        hold=settings,
    )
    if same_run:
        evaluate(before_jobs=delete_runs(project))
    else:
        open_session().close()
        assert "dir" not in settings or list(project.root.glob("other-disk/*/a/checkpoint-1"))
        delete_runs(project)()
        evaluate()
    assert project.values("text", "loss") == {1: pytest.approx(reference_loss(model))}
    assert project.values("own", "n") == {1: 15}
    assert {row["checkpoint"] for row in project.table("metrics")} == {"runs/a/checkpoint-1"}
    assert project.held() == []


def test_without_links_only_runs_that_still_save_are_copied(project, no_links):
    project.save(1, run="live")
    for path in project.save(1, run="ended").iterdir():
        os.utime(path, (1e9, 1e9))
    project.configure()
    evaluate(before_jobs=delete_runs(project))
    ended, live = project.table("status")
    assert (ended["state"], live["state"]) == ("lost", "done")
    assert "seemed to have ended" in ended["reason"]


@pytest.mark.parametrize(
    ("settings", "kept", "reason"),
    [
        ({"mode": "none"}, [], "hold.mode is none"),
        ({"max_gb": 160e-9}, [2, 3], "the hold was full"),
    ],
)
def test_what_could_not_be_held_is_lost_with_the_reason(project, capfd, settings, kept, reason):
    for step in (1, 2, 3):
        project.save(step)
    project.configure(hold=settings)
    evaluate(before_jobs=delete_runs(project))
    assert list(project.values()) == kept
    assert project.states()[1] == "lost"
    assert reason in project.states(column="reason")[1]
    assert ("warning: the hold is full" in capfd.readouterr().err) == bool(kept)


def test_a_failed_checkpoint_stays_while_there_is_room(project):
    project.save(1)
    project.write("hook-1.py", "raise ValueError")
    project.configure(hold={"max_gb": 100e-9})
    evaluate(before_jobs=delete_runs(project))
    assert project.states() == {1: "failed"}
    assert "a/checkpoint-1/model.safetensors" in project.held()
    project.save(2)
    evaluate(before_jobs=delete_runs(project))
    assert project.states() == {1: "lost", 2: "done"}
    assert "ValueError" in project.states(column="reason")[1]


def test_the_best_are_kept_as_loadable_checkpoints(project):
    import transformers

    losses = {}
    project.configure(
        tasks={"text": text_task(project)}, primary="text/loss", hold={"keep_best": 2}
    )
    for step in range(1, 6):
        losses[step] = reference_loss(
            save_model(project.root / f"runs/a/checkpoint-{step}", seed=step)
        )
        evaluate(before_jobs=delete_runs(project))
    kept = sorted((project.output / ".ckpteval/hold/a").iterdir())
    best = sorted(sorted(losses, key=losses.get)[:2])
    assert [path.name for path in kept] == [f"checkpoint-{step}" for step in best]
    assert (
        reference_loss(transformers.AutoModelForCausalLM.from_pretrained(kept[0]))
        == losses[best[0]]
    )


@contextlib.contextmanager
def copies_held_up(monkeypatch):
    """Yields once a copy has opened its files, and lets it go on at the end."""
    started, go_on, copy = threading.Event(), threading.Event(), shutil.copyfileobj

    def slowly(*arguments):
        started.set()
        go_on.wait(30)
        copy(*arguments)

    monkeypatch.setattr(held_copies, "_FICLONE", 0)
    monkeypatch.setattr(shutil, "copyfileobj", slowly)
    session = open_session()
    assert started.wait(30)
    try:
        yield session
    finally:
        go_on.set()
        session.hold.await_copies(None)


def test_a_slow_copy_stalls_no_discovery_and_survives_a_deletion(project, monkeypatch):
    project.save(1)
    project.configure(hold={"mode": "copy"})
    with copies_held_up(monkeypatch) as session:
        shutil.rmtree(project.root / "runs/a/checkpoint-1")
        project.save(2)
        session.look()
        assert session.hold.is_copying(("a", 1))
        assert [status.outcomes["probe"].state for status in session.statuses] == ["pending"] * 2
    run_jobs(session.plan(session.statuses))
    session.look()
    session.publish()
    assert project.values() == {1: 1, 2: 2}


def test_a_copy_that_mixes_two_versions_is_thrown_away(project, monkeypatch):
    path = project.write("runs/a/ckpt.pt", "")
    torch.save({"iter_num": 1, "model": {"w": torch.ones(9)}}, path)
    project.configure(checkpoints=["runs/*/ckpt.pt"], tasks={"probe": probe_task()})
    with copies_held_up(monkeypatch) as session:
        torch.save({"iter_num": 2, "model": {"w": torch.zeros(9)}}, path)
    session.look()
    session.publish()
    assert project.states() == {1: "lost", 2: "pending"}
    assert "ckpt.pt changed meanwhile" in project.states(column="reason")[1]


def test_a_step_that_was_rewritten_during_its_copy_is_copied_again(project, monkeypatch):
    weights = project.save(1) / "model.safetensors"
    project.configure(hold={"mode": "copy"})
    with copies_held_up(monkeypatch) as session:
        weights.write_bytes(one_number(7))
    session.look()
    session.close()
    delete_runs(project)()
    evaluate()
    assert project.values() == {1: 7}


def test_a_half_written_checkpoint_that_was_passed_is_abandoned(project):
    for step in (1, 2, 3):
        weights = project.save(step) / "model.safetensors"
        weights.write_bytes(weights.read_bytes()[: None if step == 2 else -1])
    project.configure()
    evaluate()
    assert project.states() == {1: "incomplete", 2: "done", 3: "incomplete"}
    reasons = project.states(column="reason")
    assert reasons[1].startswith("abandoned, since step 2")
    assert "abandoned" not in reasons[3]


def test_a_checkpoint_whose_copy_fails_is_evaluated_from_its_original(project, monkeypatch):
    attempts = []

    def fail(*_):
        attempts.append(1)
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(hold, "copy_checkpoint", fail)
    project.save(1)
    project.configure(hold={"mode": "copy"})
    with contextlib.closing(open_session()) as session:
        for _ in range(3):
            session.look()
        assert len(attempts) == 1
        run_jobs(session.plan(session.statuses))
    assert project.new_calls() == [1]


def test_a_hold_inside_a_searched_folder_is_not_taken_for_runs(project):
    project.save(1)
    project.configure(checkpoints=["runs"], hold={"dir": "runs/held"})
    with contextlib.closing(open_session()) as session:
        session.look()
        assert list(session.snapshot.catalog.runs) == ["a"]
