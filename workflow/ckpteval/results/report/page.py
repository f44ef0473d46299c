"""report.html: one file that holds its data, its style and the script that draws it."""

import base64
import hashlib
import json
from functools import cache
from importlib.resources import files
from string import Template

from ckpteval.core.store import Store
from ckpteval.results.analysis.ranking import Ranking
from ckpteval.results.report.content import content_of

_SCRIPTS = ("basics.js", "series.js", "chart.js", "tables.js", "samples.js", "main.js")


@cache
def assets() -> dict[str, str]:
    def read(name: str) -> str:
        return files(__package__).joinpath("assets", name).read_text(encoding="utf-8")

    script = "\n".join(map(read, _SCRIPTS))
    return {"page": read("page.html"), "style": read("style.css"), "script": script}


def render(store: Store, ranking: Ranking) -> bytes:
    """Build the page. Users' text goes only into its data, and only our own script may run."""
    content = content_of(store, ranking)
    data = json.dumps(content, separators=(",", ":"), allow_nan=False).replace("<", r"\u003c")
    script_hash = base64.b64encode(hashlib.sha256(assets()["script"].encode()).digest()).decode()
    return Template(assets()["page"]).substitute(assets(), data=data, hash=script_hash).encode()
