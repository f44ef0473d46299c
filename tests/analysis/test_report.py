"""What report.html says, in a real browser. test_report_view.py has its controls."""

import base64
import itertools
import json
import re
import shutil
import statistics

import numpy as np
import pytest
from playwright.sync_api import expect
from report_page import (
    IMAGE,
    SCRIPT,
    chart,
    charts,
    colours,
    column,
    data_in,
    each,
    press,
    read_with_keys,
    vertices,
)
from scipy.stats import binomtest
from scored_runs import TASK, WITH_REFERENCE, configure, generation_task, hits, republished, save

from browser import settled
from ckpteval.planning.judge_jobs import by_judge, judge_job
from ckpteval.results.report import content, curves, examples
from ckpteval.results.report.values import number
from ckpteval.tasks import estimates
from ckpteval.tasks.base import Scores
from ckpteval.tasks.python import PythonTask
from ckpteval.worker.judge_caller import Caller
from support.buckets import FolderStore, point_at
from support.inprocess import evaluate, run_jobs
from support.judge_server import JudgeServer, reply
from support.project import PROBE

NEAR_5 = """
def error(ctx):
    return {"error": abs(evaluate(ctx)["value"] - 5)}
"""


def test_the_best_checkpoint_with_its_path_and_its_ties(project, show):
    for run, top in {SCRIPT: 90, "b": 90, "c": 60}.items():
        for step, right in {0: 5, 10: top - 1, 100: top, 1000: 20 if run == "c" else top}.items():
            save(project, step, run, {"note": IMAGE * (run == "c")}, norm=step, acc=hits(right))
    save(project, 0, "base", acc=hits(40))
    configure(project, primary="t/acc", **WITH_REFERENCE)
    evaluate()
    page = show(project)
    best, path = page.locator("#best"), project.root / f"runs/{SCRIPT}/checkpoint-100"
    wilson = "{:.3f} to {:.3f}".format(*binomtest(90, 100).proportion_ci(method="wilson"))
    expect(best.locator(".score")).to_contain_text(f"t/acc0.90095% interval {wilson}")
    expect(best).to_contain_text(f"{SCRIPT}@100 has the best t/acc.")
    expect(best).to_contain_text("It ties with b@100. Steps of this run with the same value: 1000.")
    expect(best).to_contain_text("not measurably worse: 10\N{EN DASH}1000 (3 of 4).")
    expect(best).to_contain_text("base has 0.400")
    press(best, "Copy")
    assert page.evaluate("navigator.clipboard.readText()") == str(path)
    assert column(page, "best", "Rank") == ["1", "1", "3"]
    assert column(page, "drops", "Steps") == ["100 → 1000"]
    assert column(page, "runs", "note") == ["", "", IMAGE]
    assert (page.title(), page.locator("img").count()) == ("results: checkpoint evaluation", 0)

    assert charts(page) == ["t/acc"], "a task has one chart, which starts with the primary metric"
    assert page.locator(".reference").all_text_contents() == ["base"]
    press(chart(page, "t/acc"), "norm")
    expect(chart(page, "t/norm")).to_contain_text("direction unknown")

    shutil.rmtree(path)
    evaluate()
    page.reload()
    expect(best).to_contain_text("Its weights are gone")
    assert best.locator("code").all_text_contents() == [str(path), f"{path}0"]

    configure(project, primary="t/acc", hold={"keep_best": 1}, **WITH_REFERENCE)
    save(project, 2000, "c", acc=hits(99))
    evaluate()
    shutil.rmtree(project.root / "runs/c/checkpoint-2000")
    evaluate()
    page.reload()
    expect(best).to_contain_text("This is the copy in the hold")
    assert (project.root / best.locator("code").text_content() / "model.safetensors").exists()


def test_missing_results_are_named_and_break_the_curve(project, show):
    for step in range(1, 12):
        save(project, step, acc=IMAGE if step == 3 else hits(5 * step))
    project.write("runs/a/checkpoint-6/model.safetensors", b"\x10\0\0")
    configure(project, hold={"mode": "none"})
    evaluate(before_jobs=lambda: shutil.rmtree(project.root / "runs/a/checkpoint-9"))
    page = show(project)
    expect(page.locator("#best")).to_contain_text("1 failed, 1 incomplete, 1 lost")
    assert column(page, "missing", "Checkpoints") == ["a@3", "a@6", "a@9"]
    causes, remedies = column(page, "missing", "Cause"), column(page, "missing", "What to do")
    assert all(map(str.count, causes, [IMAGE, "cut off", "deleted"]))
    assert all(map(str.count, remedies, ["ckpteval retry configs/config.yaml", "wait", "watch"]))

    lines = vertices(chart(page, "t/acc").locator(".line"))
    assert list(map(len, lines)) == [2, 2, 2, 2]
    crosses = each(page.locator(".gap"), "[node.dataset.state, node.getBBox().x + 4]")
    for (_, x), before, after in zip(crosses, lines, lines[1:], strict=False):
        assert x == pytest.approx((before[-1][0] + after[0][0]) / 2, abs=0.2)
    assert [state for state, _ in crosses] == ["failed", "incomplete", "lost"]
    assert read_with_keys(page, "t/acc", "Home", *["ArrowRight"] * 2)[2][:3] == (
        "step 3",
        "a",
        "failed",
    )


def test_each_mean_says_how_many_seeds_it_has(project, show):
    right = {"seed0": {1: 10, 2: 40, 3: 70}, "seed1": {1: 20, 2: 60}, "seed2": {1: 60}}
    for run, own in right.items():
        for step, n in own.items():
            save(project, step, run, acc=hits(n))
    on_best = TASK | {"select": {"best": 1}, "options": {"split": "test"}}
    configure(project, primary="t/acc", tasks={"t": TASK, "test": on_best})
    evaluate()
    evaluate()
    page = show(project, "merge=true")
    expect(page.locator(".legend")).to_have_text("seed* (3 seeds)")
    assert read_with_keys(page, "t/acc", "Home", "ArrowRight", "ArrowRight") == [
        ("step 1", "seed*", "0.30", f"± {statistics.stdev([0.1, 0.2, 0.6]):.2f} · 3 seeds"),
        ("step 2", "seed*", "0.50", f"± {statistics.stdev([0.4, 0.6]):.2f} · 2 of 3 seeds"),
        ("step 3", "seed*", "0.700", "0.604 to 0.781 · 1 of 3 seeds: seed0"),
    ]
    dashed, hollow = (chart(page, "t/acc").locator(f"{kind}.fewer") for kind in (".line", ".dot"))
    assert (dashed.count(), hollow.count()) == (2, 2)
    assert read_with_keys(page, "test/acc", "Home")[0][-1].endswith("1 of 3 seeds: seed2")
    assert chart(page, "test/acc").locator(".line").count() == 0, "no line joins different seeds"
    assert column(page, "runs", "test/acc") == ["0.633 n=3"]
    assert column(page, "settings", "Seeds") == ["3"]


def test_wrong_and_changed_examples(project, show, monkeypatch):
    rows = [{"q": f"private {i} {IMAGE}", "a": f"{i}"} for i in range(300)]
    wrong = {1: range(100, 300), 2: range(275, 300), 3: range(50)}

    def write(step, row):
        return f"secret {SCRIPT} = {-1 if int(row['a']) in wrong[step] else row['a']}"

    task = generation_task(project, monkeypatch, rows, write, extract=r"= (\S+)")
    for step in wrong:
        project.save(step)
    project.configure(tasks={"g": task})
    evaluate()
    page = show(project)
    section = page.locator("#examples")

    def listed():
        return [
            int(re.search(r"\d+", t)[0])
            for t in section.locator(".question h3").all_text_contents()
        ]

    press(section, "wrong 25")
    assert listed() == list(range(275, 285))
    texts = section.locator(".example").first.locator("pre").all_text_contents()
    assert texts == [rows[275]["q"], "275", *[f"secret {SCRIPT} = -1", "-1"] * 2]
    press(section, "Next")
    press(section, "Next")
    assert listed() == list(range(295, 300))
    press(section, "changed 175")
    assert listed()[0] == 100
    section.get_by_label("Compare with").select_option("3")
    expect(section.get_by_role("button", name="changed 75")).to_be_visible()
    section.get_by_label("Find text").fill("private 288")
    assert listed() == [288]

    monkeypatch.setattr(content, "_MOST_BYTES_OF_EXAMPLES", 20_000)
    monkeypatch.setattr(examples, "_LEAST_BYTES", 1000)
    (project.output / "report.html").unlink()
    evaluate()
    page.reload()
    section.get_by_label("Find text").fill("")
    press(section, "all 300")
    file = re.search(r"room for \d+ of the 300. All are in (\S+jsonl)", section.text_content())[1]
    assert len((project.output / file).read_text().splitlines()) == 300
    press(section, "wrong 25")
    expect(section).not_to_contain_text("room for")

    project.configure(tasks={"g": task}, report={"samples": False})
    evaluate()
    assert not re.search("private|secret", (project.output / "report.html").read_text())


def test_categories_and_several_outputs_for_each_example(project, show, monkeypatch):
    rows = [{"q": f"q{i}", "a": "yes", "subject": ["algebra", IMAGE][i >= 2]} for i in range(6)]
    turns = itertools.cycle(["yes", "no"])

    def write(step, row):
        return "no" if step == 1 else "yes" if row["subject"] == "algebra" else next(turns)

    sampled = {"samples": 2, "temperature": 1, "metrics": ["pass@2"], "by": "subject"}
    for step in (1, 2):
        project.save(step)
    project.configure(tasks={"g": generation_task(project, monkeypatch, rows, write, **sampled)})
    evaluate()
    page = show(project)
    assert charts(page) == ["g/exact_match"]
    assert column(page, "categories", "Category") == ["all categories", IMAGE, "algebra"]
    assert column(page, "categories", "Examples") == ["6", "4", "2"]
    assert list(map(float, column(page, "categories", "a"))) == [0.67, 0.5, 1]
    assert not any("algebra" in title for title in page.locator("#runs th").all_text_contents())
    press(chart(page, "g/exact_match"), "pass@2")
    page.get_by_label("Category of g").select_option(label="algebra")
    assert charts(page) == ["g/pass@2.algebra"]

    press(page.locator("#examples"), "wrong 4")
    last = page.locator(".example").first.locator(".reply").last
    assert last.locator(".grade").all_text_contents() == ["score 0.500", "✓ right", "✗ wrong"]
    assert last.locator("pre").all_text_contents() == ["yes", "no"]


def test_thinning_keeps_the_extremes_and_seeds_still_merge(project, show, monkeypatch):
    monkeypatch.setattr(curves, "_MOST_POINTS", 43)
    spikes = {"seed0": {7: 9.0, 22: 0.5, 47: 6.0}, "seed1": {31: 7.0}}
    for run, own in spikes.items():
        for step in range(1 + (run == "seed1"), 61):
            save(project, step, run, loss=own.get(step, 2 + step / 1000))
    for step in (1, 2, 3):
        save(project, step, "short", loss=5)
    configure(project)
    evaluate()
    kept = sorted((curve["steps"] for curve in data_in(project)["metrics"][0]["curves"]), key=len)
    assert kept[0] == [1, 2, 3]
    assert all({7, 22, 31, 47, 60} <= set(steps) and len(steps) <= 20 for steps in kept[1:])
    page = show(project, "merge=true&hidden=short")
    expect(page.locator("#curves")).to_contain_text("thinned")
    read = {r[0]: r[2:] for r in read_with_keys(page, "t/loss", *["ArrowRight"] * 20)}
    assert read.pop("step 1")[1] == "1 of 2 seeds: seed0"
    assert all(details.endswith("· 2 seeds") for _, details in read.values())
    assert (read["step 7"][0], read["step 47"][0]) == ("5.5", "4.0")


def test_a_value_is_rounded_once_to_the_digits_that_its_interval_supports(project, show):
    save(project, 1, loss=0.123449999999)
    configure(project)
    evaluate()
    page = show(project)
    assert column(page, "runs", "t/loss") == ["0.1234"]

    generator = np.random.default_rng(0)
    places = generator.integers(1, 6, 300).tolist()
    # Each is within a hair of a tie, where rounding twice goes wrong.
    values = [
        (generator.integers(10**p) + 0.5) / 10**p + generator.normal() * 1e-11 for p in places
    ]
    cases = {(v, 3 * 10.0 ** (1 - p)): f"{v:.{p}f}" for v, p in zip(values, places, strict=True)}
    cases |= {
        (0.0004, 0.02): "0.000",
        (-0.0004, 0.02): "0.000",
        (12345.6, 300): "12,350",
        (30, 5000): "30",
        (1234567.8, None): "1.235e6",
        (123456, None): "123,456",
        (3.2e-7, 1e-8): "3.20e-7",
        (0, None): "0",
    }
    given = [[number(value), margin] for value, margin in cases]
    written = page.evaluate("all => all.map(([v, margin]) => format(v, margin ?? NaN))", given)
    assert written == list(cases.values())


def test_tokens_composites_and_signal(project, show):
    for run, rate in {"a": 1e6, "b": 4e6}.items():
        for step in range(1, 7):
            saved = save(project, step, run, acc=hits(10 * step + step % 2), f1=hits(50 + step % 2))
            state = {"global_step": step, "num_input_tokens_seen": int(step * rate)}
            (saved / "trainer_state.json").write_text(json.dumps(state))
    save(project, 1, "uncounted", acc=hits(1), f1=hits(1))
    save(project, 7, "a", acc="broken")
    core = {"type": "composite", "of": {"t/acc": {"chance": 0.2}, "t/f1": {}}}
    configure(project, tasks={"t": TASK, "core": core}, primary="core/score", x_axis="tokens")
    evaluate()
    page = show(project)
    figure = chart(page, "core/score")
    assert charts(page) == ["core/score", "t/acc"]
    expect(figure).to_contain_text("((t/acc - 0.2) / 0.8 + t/f1) / 2")
    expect(figure).to_contain_text("tokens unknown for 1 line")
    assert figure.locator(".gap").count() == 1, "a composite lacks what its part lacks"
    b, a = (line[-1][0] - line[0][0] for line in vertices(figure.locator(".line")))
    assert b / a == pytest.approx(4, rel=0.01)
    place, run, value, _ = read_with_keys(page, "core/score", "End", "ArrowLeft")[1]
    assert (place, run, value) == ("tokens 6M", "a", "0.50")
    assert column(page, "runs", "Tokens") == ["6M", "24M", ""]
    press(page, "step")
    assert set(colours(page, "core/score")) == {"a", "b", "uncounted"}

    rows = [row for row in project.table("signal") if row["run"] == "a"]
    assert column(page, "signal", "Metric") == [f"{row['task']}/{row['metric']}" for row in rows]
    assert column(page, "signal", "Noise") == [f"{float(row['noise']):#.2g}" for row in rows]


def test_an_average_and_the_model_at_the_start(project, show):
    for step, value in {1: 9, 2: 9, 3: 1}.items():
        project.save(step, value)
    project.save(0, 0.5, run="../models")
    source = {"path": "runs", "settle": 0, "start": "models/checkpoint-0", "average": {"last": 2}}
    # Only the averaged run's last value, (9 + 1) / 2, is near 5.
    project.write("near.py", PROBE + NEAR_5)
    tasks = {"t": {"type": "python", "function": "near.py:error"}}
    project.configure(checkpoints=[source], tasks=tasks, primary="t/error", hold={"mode": "none"})
    evaluate()
    page = show(project)
    best = page.locator("#best")
    expect(best).to_contain_text("a-avg2@3 has the best t/error.It is the mean of a at steps 2 3.")
    expect(best.locator("code")).to_have_text(
        "ckpteval save configs/config.yaml a-avg2@3 best-model"
    )
    place, run, value, _ = read_with_keys(page, "t/error", "Home", "ArrowDown", "Home")[2]
    assert re.fullmatch("step 0 · the start, .*models/checkpoint-0", place)
    assert (run, value) == ("a", "4.500")

    shutil.rmtree(project.root / "runs/a/checkpoint-3")
    evaluate()
    page.reload()
    expect(best).to_contain_text("at steps 2 3.Some of those weights are gone.")
    expect(best.locator("code")).to_contain_text("a-avg2@2")

    project.configure(checkpoints=[source | {"average": None}], tasks=tasks, primary="t/error")
    evaluate()
    page.reload()
    expect(best).to_contain_text("at steps 2 3.The config no longer makes this average.")
    expect(best.locator("code")).to_have_count(0)


def test_a_judges_grades_and_replies(project, show, monkeypatch):
    turns, grades = itertools.cycle(["good", "bad"]), {"good": 5, "bad": 2}
    project.save(1)
    with JudgeServer(lambda prompt: reply(f"{IMAGE} Grade: {grades[prompt]}")) as server:
        judge = {"url": server.url, "model": "m", "prompt": "{{ output }}", "extract": r": (\d)"}
        settings = {"samples": 2, "temperature": 1, "judge": judge}
        rows = [{"q": "q", "a": "a"}]
        task = generation_task(project, monkeypatch, rows, lambda *_: next(turns), **settings)
        project.configure(tasks={"g": task})
        evaluate()
        with republished() as session:
            (waiting,) = by_judge(session.project, session.statuses, is_local=False).values()
            Caller(judge_job(session.project, session.machine, waiting, "0"), session.store).run()
            session.look()
    shown = show(project, "only=wrong").locator("#examples")
    assert shown.locator(".grade").all_text_contents() == ["score 3.50", "score 5", "score 2"]
    said = shown.locator('[data-label="judge"] pre').all_text_contents()
    assert said == [f"{IMAGE} Grade: 5", f"{IMAGE} Grade: 2"]
    assert not shown.get_by_role("button", name="wrong").count()


def test_a_best_checkpoint_in_a_bucket(project, show, monkeypatch):
    pytest.importorskip("botocore")
    save(project, 1, acc=hits(5))
    configure(project, checkpoints={"path": "s3://runs/a", "settle": 0})
    with FolderStore(project.root) as server:
        point_at(server.server_port, project, monkeypatch)
        with republished() as session:
            session.download(lambda *_: True)
            run_jobs(session.plan(session.statuses))
            session.look()
        server.shutdown()
    expect(show(project).locator("#best code")).to_have_text("s3://runs/a/checkpoint-1")


def test_no_results_and_awkward_values(project, show, monkeypatch):
    def awkward(self, examples, checkpoint):
        nats = {1: 1000, 2: 709, 3: 1}[checkpoint.planned.step]
        metrics = {
            "perplexity": estimates.exponential(estimates.mean([nats - 1, nats + 1])),
            "always_inf_loss": estimates.exponential(estimates.mean([1000, 1001])),
            "zero": estimates.mean([0, 0]),
            "negative": estimates.mean([-1e-9 * nats, -2e-9]),
        }
        return Scores(metrics)

    monkeypatch.setattr(PythonTask, "evaluate", awkward)
    for step in (1, 2, 3):
        save(project, step)
    configure(project, tasks={"t": TASK}, primary="t/always_inf_loss")
    with republished():
        pass
    page = show(project)
    expect(page.locator("#best")).to_contain_text("There are no results yet")
    evaluate()
    page.reload()
    press(page.locator("#choose-metrics"), "All")
    expect(page.locator(".score")).to_contain_text("∞")
    expect(chart(page, "t/perplexity")).to_contain_text("1 infinite")
    for flip in ("#curves .heading", '[data-metric="t/perplexity"]'):
        assert "NaN" not in settled(page).locator("main").inner_html()
        page.locator(flip).get_by_role("checkbox").click()
    assert "NaN" not in settled(page).locator("main").inner_html()


def test_snakemake_report_has_it_attached(project):
    save(project, 1, acc=hits(5))
    configure(project)
    assert "Report: results/report.html" in project.run()
    project.run("--report", "workflow.html")
    embedded = base64.b64encode((project.output / "report.html").read_bytes())
    assert embedded in (project.root / "workflow.html").read_bytes()
