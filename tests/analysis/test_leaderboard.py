"""Across runs: ranks, seeds and reference models."""

import shutil

import numpy as np
import pytest
from scored_runs import WITH_REFERENCE, configure, hits, republished, save

from ckpteval.control.terminal.summary import print_summary
from ckpteval.formats.arguments import flattened, read_run_args
from ckpteval.results.analysis.seeds import settings_of
from support.inprocess import evaluate


def test_runs_are_ranked_and_seeds_averaged(project):
    runs = {"a": (0.1, 0, 50), "b": (0.1, 1, 70), "c": (0.1, 2, 63), "=d": (0.5, 0, 70)}
    for run, (rate, seed, right) in runs.items():
        arguments = {"optim": {"lr": rate}, "seed": seed, "output_dir": f"runs/{run}"}
        save(project, 1, run, arguments, acc=hits(right))
        save(project, 2, run, acc=hits(10))
    configure(project, primary="t/acc")
    evaluate()
    rows = project.table("leaderboard")
    assert [[row[key] for key in ("rank", "run", "step", "setting", "seeds")] for row in rows] == [
        ["1", "'=d", "1", "'=d", "1"],
        ["1", "b", "1", "optim.lr=0.1", "3"],
        ["3", "c", "1", "optim.lr=0.1", "3"],
        ["4", "a", "1", "optim.lr=0.1", "3"],
    ]
    seeds = [0.5, 0.7, 0.63]
    assert (float(rows[1]["mean"]), float(rows[1]["std"]), rows[0]["std"]) == (
        pytest.approx(np.mean(seeds)),
        pytest.approx(np.std(seeds, ddof=1)),
        "",
    )

    configure(project, {"higher_is_better": False}, primary="t/acc", group_by="seed")
    evaluate()
    rows = project.table("leaderboard")
    assert {(row["step"], row["setting"]) for row in rows} == {
        ("2", setting) for setting in ("seed=0", "b", "c")
    }
    configure(project)
    evaluate()
    assert not (project.output / "leaderboard.csv").exists()


@pytest.mark.parametrize(
    ("arguments", "group_by", "expected"),
    [
        ({"a": {}, "b": {}}, None, ["a", "b"]),
        ({"x/seed0": {}, "x/seed1": {}, "y/seed0": {}}, None, ["x/seed*", "x/seed*", "y/seed0"]),
        ({"small": {"seed": 1}, "large": {"seed": 1}}, None, ["small", "large"]),
        ({"try1": {"seed": 1}, "try2": {"seed": 2}, "z": {}}, None, ["try*", "try*", "z"]),
        ({"a": {"seed": 1, "lr": 1}, "b": {"seed": 2, "lr": 2}}, None, ["a", "b"]),
        ({"a": {"seed": 1, "model.name": 1}, "b": {"seed": 2, "model.name": 2}}, None, ["a", "b"]),
        (
            {f"{size}-seed{n}": {"seed": n} for size in "SL" for n in (0, 1)},
            None,
            ["S-seed*", "S-seed*", "L-seed*", "L-seed*"],
        ),
        ({r: {"seed": r, "init_checkpoint_path": r} for r in "ab"}, None, ["a", "b"]),
        ({r: {"seed": r, "data.root_dir": r} for r in "ab"}, None, ["a", "b"]),
        ({r: {"seed": r, "log.init_args.save_dir": r} for r in ("r1", "r2")}, None, ["r*", "r*"]),
        ({"a": {"seed": 1}, "b": {"seed": 2}}, ["run"], ["a", "b"]),
        (
            {"a": {"lr": 1, "n": 1}, "b": {"lr": 1}, "c": {}, "d": {}},
            ["lr"],
            ["lr=1"] * 2 + [*"cd"],
        ),
    ],
)
def test_which_runs_are_one_setting(arguments, group_by, expected):
    settings = settings_of(arguments, group_by)
    assert [settings[run] for run in arguments] == expected


def test_two_seeds_of_the_real_trainer_are_one_setting(tmp_path):
    import torch
    import transformers

    arguments = {}
    for run, seed, rate in (("a", 1, 0.1), ("b", 2, 0.1), ("c", 3, 0.2)):
        given = transformers.TrainingArguments(
            str(tmp_path / run), run_name=run, seed=seed, learning_rate=rate, use_cpu=True
        )
        torch.save(given, tmp_path / "training_args.bin")
        arguments[run] = flattened(read_run_args(str(tmp_path / "training_args.bin")).values)
    shared = "learning_rate=0.1"
    assert settings_of(arguments, None) == {"a": shared, "b": shared, "c": "c"}


def test_a_misspelt_group_by_warns(project, capsys):
    save(project, 1, arguments={"dropout": 0.1}, acc=1)
    configure(project, group_by=["dropuot"])
    with republished() as session:
        print_summary(session.snapshot, session.hold)
    assert 'no run has the argument "dropuot"; did you mean "dropout"?' in capsys.readouterr().err


def test_a_reference_has_a_table_of_its_own(project, capsys):
    save(project, 1, acc=hits(50))
    save(project, 0, "base", acc=hits(90))
    configure(project, primary="t/acc", checkpoints=["runs/a"])
    evaluate()
    assert not (project.output / "references.csv").exists()
    configure(project, primary="t/acc", **WITH_REFERENCE)
    evaluate()
    with republished() as session:
        print_summary(session.snapshot, session.hold)
    assert [(row["run"], row["value"]) for row in project.table("references")] == [("base", "0.9")]
    for name in ("metrics", "summary", "best", "runs", "leaderboard"):
        assert [row["run"] for row in project.table(name)] == ["a"]
    assert [row["run"] for row in project.table("status")] == ["a", "base"]
    printed = [line.split() for line in capsys.readouterr().err.splitlines()]
    assert ["t/acc", "0.5", "0.9"] in printed and ["Best", "t/acc:", "0.5", "at", "a@1"] in printed
    assert [words for words in printed if "base" in words] == [
        ["newest", "results", "a@1", "base"],
        ["Reference", "models:", "base", "0.9"],
    ]


def test_the_last_column_follows_the_best_checkpoints_files(project):
    def paths():
        evaluate()
        return {project.table(name)[0]["checkpoint"] for name in ("best", "leaderboard")}

    save(project, 1, acc=hits(90))
    save(project, 2, acc=hits(10))
    configure(project, primary="t/acc", hold={"keep_best": 1})
    assert paths() == {"runs/a/checkpoint-1"}
    shutil.rmtree("runs/a/checkpoint-1")
    assert paths() == {held := "results/.ckpteval/hold/a/checkpoint-1"}
    assert (project.root / held / "model.safetensors").exists()
    configure(project, primary="t/acc", hold={"keep_best": 0})
    assert paths() == {""}
