"""report.html in a real browser."""

import base64
import json
import re
import shutil

import numpy as np
import pytest
from playwright.sync_api import expect
from scipy.stats import binomtest
from scored_runs import TASK, WITH_REFERENCE, configure, generation_task, hits, republished, save

from browser import open_report
from ckpteval.results.report import content
from ckpteval.tasks import estimates
from ckpteval.tasks.base import Scores
from ckpteval.tasks.python import PythonTask
from support.inprocess import evaluate

SCRIPT = "<script>document.title='run'</script>"
IMAGE = '<img src="x.png" onerror="document.title=1"><!-- $data'


@pytest.fixture
def show(project):
    """Opens the report. Any error, and any request but for the file itself, fails the test."""
    if not shutil.which("chromium"):
        pytest.skip("chromium is not on PATH")
    with open_report(project.output / "report.html") as (load, troubles):
        yield load
    assert troubles == []


def column(page, section, index):
    return page.locator(f"{section} tbody td:nth-child({index})").all_text_contents()


def lines(page, metric="t/acc"):
    series = page.locator(f'[data-metric="{metric}"] .series')
    return sorted(series.evaluate_all("all => all.map(each => each.dataset.name)"))


def data_in(project):
    text = (project.output / "report.html").read_text()
    return json.loads(re.search(r'id="data">(.*?)</script>', text)[1])


def test_the_answer_and_the_controls(project, show):
    runs = {SCRIPT: (0.1, 0, 90), "b": (0.1, 1, 80), "c": (0.02, 0, 60)}
    for run, (rate, seed, top) in runs.items():
        for step, right in {0: 5, 10: top - 1, 100: top, 1000: 20 if run == "c" else top}.items():
            arguments = {"lr": rate, "seed": seed, "same": 1, "note": IMAGE * (run == "c")}
            save(project, step, run, arguments, acc=hits(right), norm=step + 1)
    save(project, 2000, "b", acc=IMAGE)
    save(project, 0, "base", acc=hits(40))
    doomed = save(project, 3000, "c", acc=hits(1))
    configure(project, primary="t/acc", hold={"mode": "none"}, **WITH_REFERENCE)
    evaluate(before_jobs=lambda: shutil.rmtree(doomed))
    page = show()

    expect(page.locator(".lead")).to_contain_text(f"{SCRIPT}@100 has the best t/acc: 0.9000")
    expect(page.locator("#best tbody tr").first).to_contain_text("10\N{EN DASH}1000 (3 of 4)")
    assert column(page, "#settings", 3) == ["0.8500", "0.6000"]
    assert column(page, "#problems", 1) == ["failed", "lost"]
    assert IMAGE in column(page, "#problems", 4)[0]
    assert column(page, "#drops", 3) == ["100 → 1000"]
    expect(page.locator('[data-metric="t/norm"]')).to_contain_text("direction unknown")
    assert page.locator(".reference").all_text_contents() == ["base"]

    assert lines(page) == [SCRIPT, "b", "c"]
    page.locator("#legend").get_by_label(SCRIPT).uncheck()
    assert lines(page) == ["b", "c"]
    page.get_by_role("button", name="None").click()
    assert lines(page) == []
    page.get_by_role("button", name="All", exact=True).click()

    dots = page.locator('[data-metric="t/acc"] [data-name="b"] circle:not(.best)')

    def gaps():
        return np.diff(dots.evaluate_all("all => all.map(dot => dot.cx.baseVal.value)"))

    assert gaps()[2] / gaps()[1] == pytest.approx(10, rel=1e-3)
    page.get_by_role("group", name="Steps").get_by_role("button", name="log").click()
    assert gaps()[2] / gaps()[1] == pytest.approx(1, rel=1e-3)
    dots.nth(2).hover(force=True)
    expect(page.locator("#tooltip th")).to_have_text("step 100")
    wilson = "{:.4f} to {:.4f}".format(*binomtest(80, 100).proportion_ci(method="wilson"))
    expect(page.locator("#tooltip .nearest")).to_have_text(f"b0.8000{wilson}")

    page.get_by_role("button", name="settings").click()
    assert lines(page) == ["c", "lr=0.1, note="]
    page.locator('[data-metric="t/acc"] [data-name^="lr"] circle').nth(2).hover(force=True)
    expect(page.locator("#tooltip .nearest")).to_contain_text("0.8500± 0.071")

    assert page.locator("#runs th").all_text_contents()[:5] == ["Run", "lr", "note", "seed", "Step"]
    page.locator("#runs").get_by_role("button", name="lr").click()
    assert column(page, "#runs", 1) == ["c", SCRIPT, "b"]
    assert column(page, "#runs", 3)[0] == IMAGE
    page.locator("#runs").get_by_role("button", name="lr").click()
    assert column(page, "#runs", 1)[-1] == "c"
    page.get_by_role("button", name="latest").click()
    assert column(page, "#runs", 6) == ["0.9000", "0.8000", "0.2000"]
    assert (page.title(), page.locator("img").count()) == ("results: checkpoint evaluation", 0)


def test_generations_side_by_side_or_kept_out(project, show, monkeypatch):
    rows = [{"q": f"private {IMAGE}", "a": "secret"}]
    task = generation_task(project, monkeypatch, rows, lambda n, row: row["a"] if n > 1 else SCRIPT)
    for run, step in (("a", 1), ("a", 2), ("b", 1)):
        project.save(step, run=run)
    project.configure(tasks={"g": task})
    evaluate()
    page = show()
    cells = page.locator("#samples td")
    assert cells.all_text_contents() == [rows[0]["q"], "secret", SCRIPT, "✓secret"]
    page.get_by_label("Run", exact=True).select_option("b")
    assert cells.all_text_contents() == [rows[0]["q"], "secret", SCRIPT]

    project.configure(tasks={"g": task}, report={"samples": False})
    evaluate()
    assert not re.search("private|secret", (project.output / "report.html").read_text())
    expect(show().locator("#samples")).to_be_hidden()


def test_many_runs_and_metrics(project, show):
    for number in range(12):
        metrics = {f"m{i}_acc": number + i for i in range(30)}
        save(project, 1, f"lr{number // 2}/seed{number % 2}", **metrics)
    configure(project)
    evaluate()
    page = show()
    assert len(lines(page, "t/m0_acc")) == 6, "many runs start as settings"
    page.get_by_role("button", name="Show all 12").click()
    assert len(column(page, "#best > .card:not(#settings)", 2)) == 12
    page.get_by_role("button", name="runs", exact=True).click()
    page.get_by_role("button", name="None").click()
    page.get_by_placeholder("Find runs").fill("LR3")
    page.get_by_role("button", name="All", exact=True).click()
    page.get_by_placeholder("Find metrics").fill("m29")
    assert lines(page, "t/m29_acc") == ["lr3/seed0", "lr3/seed1"]
    page.get_by_placeholder("Find metrics").fill("")
    page.locator('[data-metric="t/m28_acc"]').scroll_into_view_if_needed()
    expect(page.locator('[data-metric="t/m28_acc"] .series')).to_have_count(2)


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
    expect(show().locator("#best")).to_contain_text("There are no results yet")
    evaluate()
    page = show()
    expect(page.locator(".lead")).to_contain_text("∞")
    expect(page.locator('[data-metric="t/perplexity"]')).to_contain_text("1 infinite")
    page.locator('[data-metric="t/perplexity"]').get_by_label("log").uncheck()
    assert "NaN" not in page.locator("main").inner_html()


def test_long_curves_are_thinned_around_what_matters(project, monkeypatch):
    monkeypatch.setattr(content, "_MOST_POINTS", 13)
    for step in range(1, 41):
        save(project, step, acc=hits({7: 62, 22: 5}.get(step, 60)))
    for step in (1, 2, 3):
        save(project, step, "short", acc=hits(1))
    configure(project)
    evaluate()
    long, short = (curve["steps"] for curve in data_in(project)["metrics"][0]["curves"])
    assert {1, 7, 21, 22, 40} <= set(long)
    assert (len(long) <= 10, short) == (True, [1, 2, 3])


def test_snakemake_report_has_it_attached(project):
    save(project, 1, acc=hits(5))
    configure(project)
    assert "Report: results/report.html" in project.run()
    project.run("--report", "workflow.html")
    embedded = base64.b64encode((project.output / "report.html").read_bytes())
    assert embedded in (project.root / "workflow.html").read_bytes()
