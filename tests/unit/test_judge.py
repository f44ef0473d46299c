"""Judges: a URL that limits its rate, times out and talks nonsense; and a local model."""

import contextlib
import json
import re
import shutil
import statistics
import time
from collections import Counter
from email.utils import formatdate

import pytest
import torch

from ckpteval.config.project import Project
from ckpteval.control import commands
from ckpteval.core.errors import UserError
from ckpteval.planning.judge_jobs import by_judge, judge_job
from ckpteval.results.analysis.pairing import why_unpaired
from ckpteval.results.publishing import backlog
from ckpteval.tasks.judge import Judge
from ckpteval.worker.judge import remote
from ckpteval.worker.judge_caller import Caller
from support.inprocess import CONFIG, evaluate, open_session
from support.judge_server import JudgeServer, reply
from support.models import SENTENCES, save_model, tiny_tokenizer
from support.project import wait_until

ROWS = [{"id": i, "text": s, "kind": "ab"[i % 2]} for i, s in enumerate(SENTENCES + SENTENCES[:2])]
TASK = {"type": "generation", "data": "rows.jsonl", "prompt": "{{ text }}", "max_new_tokens": 4}
KEY = "sk-not-a-real-key"


def row_of(prompt):
    return int(prompt.partition(":")[0])


def grade_by_row(prompt):
    return reply(f"Not Grade: 99, but\nGrade: {row_of(prompt)}")


@pytest.fixture
def server(project, monkeypatch):
    monkeypatch.setattr(remote, "_FIRST_PAUSE", 0.01)
    project.write_rows("rows.jsonl", ROWS)
    save_model("runs/a/checkpoint-1", seed=1)
    with JudgeServer(grade_by_row) as made:
        yield made


def configure(project, server, task=(), others=(), config=(), **judge):
    judge = {"model": "grader", "prompt": "{{ id }}: {{ output }}"} | judge
    judge = {"url": server.url, "extract": r"Grade: (\d+)"} | judge if server else judge
    project.configure(
        tasks={"t": TASK | dict(task) | {"judge": judge}, **dict(others)}, **dict(config)
    )


def run():
    """Generate, and then do what the judge's own process does."""
    evaluate()
    with contextlib.closing(open_session()) as session:
        try:
            for waiting in by_judge(session.project, session.statuses, is_local=False).values():
                job = judge_job(session.project, session.machine, waiting, "0")
                Caller(job, session.store).run()
        finally:
            session.look()
            session.publish()


def reason(project):
    return project.states("t", "reason")[1]


def test_grades_are_averaged_by_row_and_nonsense_is_counted_but_not_scored(project, server):
    def answer(prompt):
        nonsense = {0: "I would rather not. \ud800", 1: ""}
        return reply(nonsense.get(row_of(prompt), f"Grade: {len(prompt)}"))

    server.answer = answer
    configure(project, server, {"samples": 3, "temperature": 1, "by": "kind"}, system="Be fair.")
    run()
    lines = project.samples("a", 1, "t")
    means = [statistics.mean(len(f"{i}: {o}") for o in lines[i]["outputs"]) for i in range(2, 8)]
    assert project.values("t", "judge") == {1: pytest.approx(statistics.mean(means))}
    assert project.values("t", "judge.b") == {1: pytest.approx(statistics.mean(means[1::2]))}
    assert project.values("t", "judge_unparsed") == {1: 0.25}
    row = next(row for row in project.table("metrics") if row["metric"] == "judge")
    assert (row["n"], float(row["stderr"])) == (
        "6",
        pytest.approx(statistics.stdev(means) / 6**0.5),
    )
    assert lines[1]["judge_replies"] == [""] * 3
    assert lines[1]["judge"] is None
    call = server.calls[0]
    assert (call["path"], call["key"]) == ("/v1/chat/completions", None)
    turns = [{"role": "system", "content": "Be fair."}, {"role": "user", "content": call["prompt"]}]
    assert call["body"] == {"model": "grader", "messages": turns, "temperature": 0}


def test_too_much_nonsense_fails_and_a_better_pattern_costs_nothing(project, server):
    server.answer = lambda prompt: reply("Grade: 1" if row_of(prompt) > 2 else "My verdict is NO")
    configure(project, server)
    run()
    assert project.states("t") == {1: "failed"}
    assert "no grade for 3 of 8 outputs; for rows.jsonl" in reason(project)
    assert "'My verdict is NO'" in reason(project)
    assert not project.values("t", "judge")
    assert commands.forget_failures(Project.load(CONFIG)) == 1
    assert not list(project.output.glob(".ckpteval/failures/*"))
    configure(project, server, extract=r"\w+$", grades={"1": 1, "no": 0})
    run()
    assert project.values("t", "judge") == {1: 5 / 8}
    assert len(server.calls) == 8


def test_nothing_is_paid_for_twice_and_check_counts_the_calls(project, server, capsys):
    def promised():
        commands.check(Project.load(CONFIG))
        return re.search(r"would make (.*) calls? to the judge", capsys.readouterr().out)[1]

    shutil.copytree("runs/a/checkpoint-1", "runs/a/checkpoint-2")
    configure(project, server)
    assert promised() == "up to 16"
    run()
    assert project.values("t", "judge") == {1: 3.5, 2: 3.5}
    assert (len(server.calls), promised()) == (8, "0")

    shutil.rmtree("runs/a")
    shutil.rmtree(project.output / ".ckpteval")
    configure(project, server, prompt="{{ id }}: {{ output }}{{ '!' if id < 3 }}")
    assert promised() == "3"
    run()
    assert project.all_done()
    assert len(server.calls) == 11


def test_a_judge_is_added_to_stored_text_and_taken_away_again(project, server):
    task = {"target": "{{ text }}"}
    project.configure(tasks={"t": TASK | task})
    evaluate()
    before = project.samples("a", 1, "t")
    shutil.rmtree("runs/a")
    project.write_rows("rows.jsonl", [row | {"output": "mine"} for row in ROWS])
    prompt = "{{ id }}: {{ output }}|{{ row.output }}|{{ prompt }}|{{ target }}"
    configure(project, server, task, prompt=prompt)
    run()
    assert f"0: {before[0]['output']}|mine|{SENTENCES[0]}|{SENTENCES[0]}" in server.prompts()
    assert [r["metric"] for r in project.table("metrics")] == [
        "exact_match",
        "judge",
        "judge_unparsed",
    ]
    project.configure(tasks={"t": TASK | task})
    assert not evaluate()
    assert project.samples("a", 1, "t") == before


def test_a_judge_that_is_down_hides_no_other_metric_and_delays_no_other_task(project, server):
    save_model("runs/a/checkpoint-2", seed=2)
    scored = {"target": "{{ text }}", "metrics": ["cer"], "by": "kind"}
    others = {"best": TASK | scored | {"select": {"best": 1}, "max_new_tokens": 2}}
    configure(project, server, scored, others, {"primary": "t/cer"})
    evaluate()
    before = project.values("t", "cer")
    assert (list(before), project.states("t")) == ([1, 2], {1: "pending", 2: "pending"})
    assert len(project.samples("a", 1, "t")) == 8
    assert "pending" in project.states("best").values()
    with contextlib.closing(open_session()) as session:
        assert not backlog._points(session.snapshot.table, session.statuses[0])

    first = {f"{i}: {line['output']}" for i, line in enumerate(project.samples("a", 1, "t"))}
    server.answer = lambda prompt: grade_by_row(prompt) if prompt in first else reply("No.")
    run()
    assert project.states("t") == {1: "done", 2: "failed"}
    assert (project.values("t", "cer"), project.values("t", "judge")) == (before, {1: 3.5})
    with contextlib.closing(open_session()) as session:
        (curve,) = (each for each in session.snapshot.table.curves if each.name == "t/cer")
    assert why_unpaired(*curve.points) is None


def test_a_judge_that_moves_is_not_paid_again_but_another_version_is(project, server):
    server.answer = lambda prompt: (400, {}, "no such model")
    configure(project, server)
    run()
    assert project.states("t") == {1: "failed"}
    with JudgeServer(grade_by_row) as moved:
        configure(project, moved)
        run()
    assert project.values("t", "judge") == {1: 3.5}
    server.calls.clear()
    server.answer = lambda prompt: reply("Grade: 1")
    configure(project, server)
    run()
    assert (project.values("t", "judge"), server.calls) == ({1: 3.5}, [])
    configure(project, server, version=2)
    run()
    assert project.values("t", "judge") == {1: 1}
    twin = TASK | {"judge": {"model": "grader", "url": moved.url, "prompt": "{{ output }}"}}
    configure(project, server, others={"twin": twin})
    with pytest.raises(UserError, match='both named "grader", at two URLs'):
        Project.load(CONFIG)


def test_a_grade_within_the_judges_thinking_does_not_count():
    judge = Judge(model="m", prompt="", extract=r"Grade: (\d+)")
    assert judge.grade_in("<think>Grade: 3? No, wait") is None
    assert judge.grade_in("Grade: 3? No.</think>I cannot say.") is None
    assert Judge(model="m", prompt="").grade_in("<think>Perhaps 3.</think>\n\n7") == 7


def test_only_selected_checkpoints_are_judged(project, server):
    save_model("runs/a/checkpoint-2", seed=2)
    configure(project, server)
    evaluate()
    assert project.states("t") == {1: "pending", 2: "pending"}
    alike = TASK | {"select": {"latest": 1}, "judge": {"model": "grader", "url": server.url}}
    alike["judge"] |= {"prompt": "{{ id }}: {{ output }}", "extract": r"(\d+)$"}
    configure(project, server, {"select": {"latest": 1}}, others={"alike": alike})
    run()
    assert project.states("alike") == {2: "done"}
    assert project.states("t") == {1: "stale", 2: "done"}
    assert len(server.calls) == 8


@pytest.mark.parametrize("as_date", [False, True])
def test_retry_after_makes_every_request_wait(project, server, as_date):
    limited = []

    def answer(prompt):
        if row_of(prompt) == 0 and not limited:
            wait_until(lambda: len(server.calls) == 3)
            limited.append(time.monotonic())
            wait = formatdate(int(time.time()) + 3, usegmt=True) if as_date else "2"
            return 429, {"Retry-After": wait}, "slow down"
        if row_of(prompt) in (1, 2):  # these are under way meanwhile
            wait_until(lambda: limited)
            time.sleep(1.5)
        return grade_by_row(prompt)

    server.answer = answer
    configure(project, server, parallel=3, retries=0)
    run()
    assert project.values("t", "judge") == {1: 3.5}
    assert (len(server.calls), server.most_at_once) == (9, 3)
    assert min(call["at"] for call in server.calls[3:]) >= limited[0] + 1.99


def test_each_kind_of_passing_fault_is_retried_a_few_at_a_time(project, server):
    tries = Counter()
    faults = [
        None,
        (500, {}, "oops"),
        (429, {}, ""),
        (200, {}, "<html>"),
        (200, {}, '{"choices": []}'),
    ]

    def answer(prompt):
        tries[row := row_of(prompt)] += 1
        server.closing.wait(60 if (row, tries[row]) == (5, 1) else 0.02)
        return faults[row] if row < 5 and tries[row] == 1 else grade_by_row(prompt)

    server.answer = answer
    configure(project, server, timeout=3, parallel=2)
    run()
    assert project.values("t", "judge") == {1: 3.5}
    assert [tries[row] for row in range(8)] == [2] * 6 + [1] * 2
    assert server.most_at_once <= 3  # with the one that timed out


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ((503, {}, "down"), "status 503: down"),
        ((401, {}, f"bad key {KEY}"), "status 401: bad key [key]"),
        ((429, {"Retry-After": "86400"}, "quota"), "it asks for a pause of 86400 s"),
        ((307, {"Location": "/elsewhere"}, ""), "status 307"),
        ("silence", "did not answer within 2 s"),
    ],
)
def test_an_outage_leaves_the_result_pending(project, server, monkeypatch, fault, said):
    def answer(prompt):
        if row_of(prompt) < 5:
            return grade_by_row(prompt)
        return server.closing.wait(60) and None if fault == "silence" else fault

    monkeypatch.setenv("JUDGE_KEY", KEY)
    server.answer = answer
    configure(project, server, key_env="JUDGE_KEY", parallel=1, retries=1, timeout=2)
    with pytest.raises(UserError, match=re.escape(said)):
        run()
    assert project.states("t") == {1: "pending"}
    assert said in reason(project)
    server.answer = grade_by_row
    run()
    assert project.values("t", "judge") == {1: 3.5}
    assert sorted(map(row_of, server.prompts())) == list(range(8))
    assert {call["key"] for call in server.calls} == {f"Bearer {KEY}"}
    assert not project.files_with(KEY)


def test_a_refused_prompt_has_no_grade_but_refused_settings_fail_at_once(project, server):
    server.answer = lambda prompt: (400, {}, "temperature is not supported")
    configure(project, server, {"samples": 8, "temperature": 1}, parallel=1)
    run()
    assert project.states("t") == {1: "failed"}
    assert "temperature is not supported" in reason(project)
    assert len(server.calls) == 10
    server.answer = lambda p: (400, {}, "filtered") if row_of(p) == 7 else grade_by_row(p)
    configure(project, server, options={"temperature": None, "seed": 3})
    run()
    assert project.values("t", "judge") == {1: 3}
    assert project.values("t", "judge_unparsed") == {1: 1 / 8}
    assert server.calls[-1]["body"].keys() == {"model", "messages", "seed"}


@pytest.mark.parametrize(
    ("judge", "said"),
    [
        ({"prompt": "{{ text }}"}, "does not show the judge what the model wrote"),
        ({"prompt": "{{ txet }} {{ output }}"}, 'judge.prompt uses "txet"'),
        ({"key_env": KEY}, "not the key"),
        ({"url": f"http://me:{KEY}@127.0.0.1/v1"}, "put its key in `key_env`"),
        ({"url": "127.0.0.1:8000"}, "write it like"),
        ({"grades": {True: 1}}, "in quotes"),
        ({"dtype": "float32"}, "only for a local judge"),
        ({"url": None, "key_env": "KEY"}, "only for a judge with a `url`"),
        ({"url": None, "model": "./nowhere"}, 'judge.model: "./nowhere" does not exist'),
    ],
)
def test_mistakes_show_before_any_job(project, server, judge, said):
    configure(project, server, **judge)
    with pytest.raises(UserError, match=re.escape(said)) as caught:
        open_session(read_only=True)
    assert KEY not in str(caught.value)


def test_one_job_loads_a_local_judge_for_all_checkpoints(project, server):
    save_model("runs/a/checkpoint-2", seed=2)
    judge, tokenizer = save_model("judge", seed=7), tiny_tokenizer()
    settings = {"max_tokens": 3, "extract": "(?s)^()", "grades": {"": 2}}
    settings["prompt"] = "{{ 'x' * 200 if id == 0 else id }}: {{ output }}"
    configure(project, None, model="judge", **settings)
    evaluate()
    assert project.states("t") == {1: "pending", 2: "pending"}
    (job,) = evaluate()
    assert len(job.checkpoints) == 2
    assert project.values("t", "judge") == {1: 2, 2: 2}
    assert project.values("t", "judge_unparsed") == {1: 1 / 8, 2: 1 / 8}
    too_long, *lines = project.samples("a", 2, "t")
    assert too_long["judge_reply"] is None
    for number, line in enumerate(lines, 1):
        turns = [{"role": "user", "content": f"{number}: {line['output']}"}]
        ids = tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
        written = judge.generate(torch.tensor([ids]), max_new_tokens=3, do_sample=False)[0]
        assert line["judge_reply"] == tokenizer.decode(
            written[len(ids) :], skip_special_tokens=True
        )

    shutil.move("judge", "moved")
    configure(project, None, model="moved", **settings)
    assert not evaluate()
    save_model("moved", seed=8)
    assert len(evaluate()) == 1
    assert project.samples("a", 2, "t")[1:] != lines


def test_the_hold_keeps_a_checkpoint_for_the_judge_only_if_it_may_be_the_best(project, server):
    configure(project, server, config={"primary": "t/judge", "hold": {"keep_best": 1}})
    evaluate()
    assert project.held()
    configure(project, server)
    evaluate()
    assert not [name for name in project.held() if name.endswith(".safetensors")]


@pytest.mark.slow
def test_run_calls_the_judge_and_goes_on_after_an_outage(project, server):
    configure(project, server, retries=0)
    evaluate()
    server.answer = lambda prompt: (503, {}, "down for repairs")
    assert "down for repairs" in project.run(status=1)
    server.answer = grade_by_row
    assert "Judging t for 1 checkpoint" in project.run()
    assert project.values("t", "judge") == {1: 3.5}


@pytest.mark.slow
def test_a_silent_judge_holds_up_nothing_under_a_watcher(project, server):
    def answer(prompt):
        wait_until((project.root / "go").exists, 200)
        return grade_by_row(prompt)

    server.answer = answer
    loss = {"type": "perplexity", "data": "rows.jsonl"}
    configure(project, server, others={"loss": loss}, config={"watch": {"poll": 1}}, timeout=300)
    watcher = project.watch("--cores", "1")
    wait_until(lambda: server.calls)
    save_model("partial", seed=2)
    shutil.move("partial", "runs/a/checkpoint-2")
    wait_until(lambda: project.states("loss") == {1: "done", 2: "done"})
    assert "done" not in project.states("t").values()
    project.write("go", "")
    wait_until(project.all_done)
    project.ckpteval("stop")
    assert watcher.wait(60) == 0, watcher.text()
    assert len(server.calls) == len(set(server.prompts()))


@pytest.mark.slow
def test_one_run_generates_judges_and_then_tests_the_best(project, server):
    save_model("runs/a/checkpoint-2", seed=2)
    save_model("judge", seed=7)
    local = {"model": "judge", "prompt": "{{ output }}", "extract": "^()", "grades": {"": 1}}
    others = {"best": TASK | {"select": {"best": 1}, "judge": local}}
    server.answer = lambda prompt: reply(f"Grade: {len(prompt)}")
    configure(project, server, others=others, config={"primary": "t/judge"})
    project.run()
    grades = project.values("t", "judge")
    assert project.values("best", "judge") == {max(grades, key=grades.get): 1}
    metrics = project.output / "a/eval-results-1/metrics.json"
    assert json.loads(metrics.read_text())["metrics"]["t/judge"] == grades[1]
    project.ckpteval("clean")
    assert not evaluate()
    assert project.all_done()


@pytest.mark.slow
def test_a_race_and_a_target_wait_for_the_judge(project, server):
    save_model("runs/a/checkpoint-2", seed=2)
    configure(project, server)
    evaluate()
    project.ckpteval("eval", "a@1", "--cores", "1")
    assert project.states("t") == {1: "done", 2: "pending"}
    server.answer = lambda prompt: reply("Grade: 9")
    printed = project.ckpteval(
        "race", "--run", "a", "--metric", "t/judge", "--json", "--cores", "1"
    )
    assert '"best": 2' in printed


@pytest.mark.slow
@pytest.mark.slurm
def test_a_local_judges_job_asks_slurm_for_its_own_resources(cluster, server):
    save_model("judge", seed=7)
    resources = {"gpu": 0, "threads": 1, "mem_mb": 1500}
    judge = {"extract": "^()", "grades": {"": 1}, "resources": {"slurm_extra": "--nice=7"}}
    configure(cluster, None, config={"resources": resources}, model="judge", **judge)
    evaluate()
    cluster.command("snakemake", "--profile", "slurm")
    assert cluster.values("t", "judge") == {1: 1}
    (job,) = cluster.slurm_jobs()
    assert "Nice=7 " in job


PEEK = """
import os
from pathlib import Path

def evaluate(ctx):
    # What a process was started with is what Slurm has stored.
    got = b"JUDGE_KEY=" in Path("/proc/self/environ").read_bytes()
    return {"has": "JUDGE_KEY" in os.environ, "got": got}
"""


def configure_peeking(project, server, **config):
    project.write("peek.py", PEEK)
    project.environment["JUDGE_KEY"] = KEY
    peek = {"type": "python", "function": "peek.py:evaluate"}
    configure(project, server, others={"peek": peek}, config=config, key_env="JUDGE_KEY")


@pytest.mark.slow
def test_users_code_in_a_job_does_not_get_the_key(project, server):
    configure_peeking(project, server)
    project.run()
    assert project.values("peek", "has") == {1: 0}
    assert {call["key"] for call in server.calls} == {f"Bearer {KEY}"}


@pytest.mark.slow
@pytest.mark.slurm
def test_slurm_does_not_get_the_key(cluster, server):
    configure_peeking(cluster, server, resources={"gpu": 0, "threads": 1, "mem_mb": 1500})
    cluster.command("snakemake", "--profile", "slurm")
    assert cluster.values("peek", "got") == {1: 0}
    assert {call["key"] for call in server.calls} == {f"Bearer {KEY}"}
