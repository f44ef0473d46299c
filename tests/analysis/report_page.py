"""Reading report.html as its reader sees it."""

import json
import re

from browser import settled

SCRIPT = "<script>document.title='run'</script>"
IMAGE = '<img src="x.png" onerror="document.title=1"><!-- $data'


def data_in(project):
    text = (project.output / "report.html").read_text()
    return json.loads(re.search(r'id="data">(.*?)</script>', text)[1])


def address(page):
    """`page.url` is a copy, which lags behind the page on a busy machine."""
    return page.evaluate("location.href")


def each(locator, expression):
    return locator.evaluate_all(f"all => all.map(node => {expression})")


def column(page, table, title):
    root = settled(page).locator(f'[data-table="{table}"]')
    place = root.locator("th").all_text_contents().index(title) + 1
    return root.locator(f"td:nth-child({place})").all_text_contents()


def chart(page, metric):
    return settled(page).locator(f'figure[data-metric="{metric}"]')


def charts(page):
    return each(settled(page).locator("figure"), "node.dataset.metric")


def colours(page, metric):
    """The colour of each line, by its name."""
    lines = chart(page, metric).locator(".series")
    return dict(each(lines, "[node.dataset.name, getComputedStyle(node).color]"))


def vertices(lines):
    """The (x, y) through which each of these paths goes."""
    paths = each(lines, "node.getAttribute('d')")
    return [[tuple(map(float, xy.split(","))) for xy in path[1:].split("L")] for path in paths]


def scrolled_to(locator):
    """A scroll closes the tooltip, and its event comes only with the next frame."""
    locator.scroll_into_view_if_needed()
    locator.page.evaluate("new Promise(requestAnimationFrame)")
    return locator


def read_with_keys(page, metric, *keys):
    """The tooltip's heading and its chosen row, after each key."""
    scrolled_to(chart(page, metric).locator(".plot > svg")).evaluate(
        "node => node.focus({preventScroll: true})"
    )
    read = []
    for key in keys:
        page.keyboard.press(key)
        read.append(tuple(page.locator("#tooltip > b, #tooltip .nearest td").all_text_contents()))
    return read


def press(root, name):
    root.get_by_role("button", name=name, exact=True).click()
