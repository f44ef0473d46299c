"""The controls of report.html, in a real browser, on a sweep of 50 runs with 40 metrics."""

import re

import numpy as np
import pytest
from playwright.sync_api import expect
from report_page import (
    address,
    chart,
    charts,
    colours,
    column,
    each,
    press,
    read_with_keys,
    scrolled_to,
    vertices,
)
from scored_runs import TASK, configure, generation_task, save

from browser import settled
from support.inprocess import evaluate
from support.project import Project

PRIMARY = "t/m0_acc"
PHONE = {"viewport": {"width": 390, "height": 800}, "has_touch": True, "is_mobile": True}
# All that the reader sees of the controls and of the content.
SEEN = """() => [
  [...document.querySelectorAll("input, select")].map((each) => [each.value, each.checked]),
  document.querySelector("main").innerHTML,
]"""


def name(rate, seed):
    return f"llama-1b-fineweb-edu-cosine-warmup2000-lr{rate}-seed{seed}-bf16-packed-final"


def short(rate, seed):
    return f"…lr{rate}-seed{seed}…"


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("sweep"))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(project.root)
        for rate, seed in np.ndindex(10, 5):
            for step in (1, 10, 100):
                metrics = {f"m{i}_acc": rate + seed / 10 + i + len(str(step)) for i in range(39)}
                save(project, step, name(rate, seed), {"lr": rate, "seed": seed}, **metrics)
        rows = [{"q": "q", "a": "right"}]
        task = generation_task(project, patch, rows, lambda step, _: f"written at {step}")
        configure(project, tasks={"t": TASK, "g": task}, primary=PRIMARY)
        evaluate()
    return project


def test_a_choice_of_runs_and_metrics_holds_and_keeps_its_colours(sweep, show):
    page = show(sweep)
    assert (charts(page), len(colours(page, PRIMARY))) == ([PRIMARY, "g/exact_match"], 10)
    page.get_by_label("Merge seeds").uncheck()
    before = colours(page, PRIMARY)
    assert len(set(before.values())) == 50

    runs, metrics = page.locator("#choose-runs"), page.locator("#choose-metrics")
    runs.get_by_label("Find runs").fill("LR3 seed0")
    press(runs, "Only these")
    runs.get_by_label("Find runs").fill("")
    for run in (short(3, 4), short(7, 2)):
        runs.get_by_label(run).check()
    metrics.get_by_label("t/m5_acc").check()
    metrics.get_by_label("Find metrics").fill("m38")
    metrics.get_by_label("t/m38_acc").check()
    chosen = [name(3, 0), name(3, 4), name(7, 2)]
    assert colours(page, "t/m38_acc") == {run: before[run] for run in chosen}

    page.get_by_label("Merge seeds").check()
    assert charts(page) == ["t/m5_acc", "t/m38_acc"]
    merged = {name(3, "*"): before[name(3, 0)], name(7, 2): before[name(7, 2)]}
    assert colours(page, "t/m5_acc") == merged
    assert column(page, "runs", "t/m38_acc") == ["48.20", "44.20 n=2"]
    page.get_by_label("Merge seeds").uncheck()
    assert colours(page, "t/m5_acc") == {run: before[run] for run in chosen}


def test_back_reload_and_a_sent_url_give_the_same_view(sweep, show):
    page = show(sweep)
    page.get_by_label("Merge seeds").uncheck()
    page.get_by_label("Log x axis").check()
    page.get_by_label("from", exact=True).fill("10")
    page.get_by_label("Metric of t").select_option("t/m7_acc")
    page.locator("#choose-runs").get_by_label(short(9, 4)).uncheck()
    press(page.locator("#runs"), "latest")
    press(page.locator("#runs"), "seed")
    page.get_by_label("Run", exact=True).select_option(name(2, 1))
    page.get_by_role("combobox", name="Checkpoint").select_option("10")
    page.mouse.move(0, 0)

    def seen(page):
        controls, content = settled(page).evaluate(SEEN)
        return controls, re.sub(r' (class=""|tabindex="-1")', "", content)

    chosen, url = seen(page), address(page)
    expect(page.locator("#examples")).to_contain_text(f"{name(2, 1)}@10")
    page.goto(sweep.write("other.html", "elsewhere").as_uri())
    page.go_back()
    assert seen(page) == chosen
    page.reload()
    assert seen(page) == chosen
    assert seen(show(sweep, url.partition("#")[2])) == chosen

    # A URL from an older report may name what is no longer there.
    page.goto(url.partition("#")[0] + "#x=gone&tabs=gone&exampleRun=gone&page=-3&to=x&only=y")
    expect(page.get_by_label("Merge seeds")).to_be_checked()
    assert len(colours(page, PRIMARY)) == 10
    page.go_back()
    expect(page.get_by_label("Merge seeds")).not_to_be_checked()
    assert seen(page) == chosen


def test_the_table_shows_all_and_keeps_its_names_and_its_place(sweep, show):
    page = show(sweep, "merge=false")
    for table in ("best", "runs"):
        press(page.locator(f'[data-table="{table}"]'), "Show all 50")
        assert sorted(column(page, table, "Run")) == [short(*each) for each in np.ndindex(10, 5)]
    box = page.locator("#runs .scroll")
    box.evaluate("node => node.scrollTo(node.scrollWidth, 300)")
    place = each(box, "[node.scrollLeft, node.scrollTop]")
    press(box, "t/ m38_acc")
    assert column(page, "runs", "Run")[:2] == [short(9, 4), short(9, 3)]
    page.keyboard.press("Enter")
    assert column(page, "runs", "Run")[:2] == [short(0, 0), short(0, 1)]
    assert each(box, "[node.scrollLeft, node.scrollTop]") == place
    assert min(place[0]) >= 300
    label = box.locator("tbody .label").nth(20)
    assert 0 < label.bounding_box()["x"] - box.bounding_box()["x"] < 20


def test_the_mouse_and_the_keyboard_read_and_zoom(sweep, show):
    page = show(sweep, f"runs={name(1, 0)}&runs={name(2, 0)}")
    assert read_with_keys(page, PRIMARY, "End", "ArrowLeft", "ArrowDown") == [
        ("step 100", short(2, 0), "5", ""),
        ("step 10", short(2, 0), "4", ""),
        ("step 10", short(1, 0), "3", ""),
    ]
    page.keyboard.press("Escape")
    expect(page.locator("#tooltip")).to_be_hidden()

    def gaps():
        line = vertices(chart(page, PRIMARY).locator(".line"))[0]
        return np.diff([x for x, _ in line])

    assert gaps()[1] / gaps()[0] == pytest.approx(10, rel=0.01)
    page.get_by_label("Log x axis").press("Space")
    assert gaps()[1] / gaps()[0] == pytest.approx(1, rel=0.01)
    dots = chart(page, PRIMARY).locator(".series").last.locator(".dot")
    scrolled_to(dots.nth(1)).hover(force=True)
    expect(page.locator("#tooltip .nearest")).to_have_text(f"{short(2, 0)}4")
    page.mouse.down()
    page.mouse.move(1350, 500)
    page.mouse.up()
    assert address(page).endswith("from=10&to=100")
    press(page, "Reset")
    assert "from" not in address(page)


def test_a_phone_in_dark_mode(sweep, show):
    page = show(sweep, "merge=false", color_scheme="dark", **PHONE)
    assert page.evaluate("[document.documentElement.scrollWidth, innerWidth]") == [390, 390]
    paint = "[getComputedStyle(node).color, getComputedStyle(node).backgroundColor]"
    for ink, ground in each(page.locator("body, .card, td"), paint):
        assert int(re.search(r"\d+", ink)[0]) > 140
        assert float(re.search(r"[\d.]+", ground)[0]) < (0.2 if "srgb" in ground else 50)
    page.locator("#choose-runs summary").tap()
    page.locator("#choose-runs").get_by_role("button", name="None").tap()
    page.locator("#choose-runs").get_by_label(short(9, 4)).tap()
    scrolled_to(chart(page, PRIMARY).locator(".dot").last).tap(force=True)
    expect(page.locator("#tooltip")).to_have_text(f"step 100{short(9, 4)}12.40")
    tooltip = page.locator("#tooltip").bounding_box()
    assert 0 <= tooltip["x"] <= 390 - tooltip["width"]
    page.locator("#curves h2").tap()
    expect(page.locator("#tooltip")).to_be_hidden()


def test_printing_draws_every_chart_and_every_column(sweep, show):
    page = show(sweep, color_scheme="dark")
    record = """addEventListener("beforeprint", () => window.printed = [
      [...document.querySelectorAll("figure")].map((each) => each.querySelectorAll(".line").length),
      [...document.querySelectorAll("#runs table")].map((each) => each.rows[0].cells.length),
    ])"""
    page.evaluate(record)
    # The print starts before the charts out of sight have had their turn.
    page.evaluate("""window.setTimeout = () => {};
      document.querySelector("[data-key='all metrics']").click()""")
    assert page.locator("figure").last.locator(".line").count() == 0
    assert page.pdf().startswith(b"%PDF")
    lines, columns = page.evaluate("printed")
    assert lines == [10] * 25
    assert (max(columns), sum(columns) - len(columns)) == (8, 43)
    page.emulate_media(media="print")
    assert each(page.locator(".answer"), "getComputedStyle(node).backgroundColor") == [
        "rgb(255, 255, 255)"
    ]
    assert page.locator(".plot > svg").first.bounding_box()["height"] > 150
