"""report.html: one file that holds its data, its style and the script that draws it."""

import base64
import hashlib
from functools import cache
from importlib.resources import files
from string import Template

from ckpteval.config.project import Project
from ckpteval.core.digest import digest
from ckpteval.results.analysis.ranking import Ranking
from ckpteval.results.report.content import content_of
from ckpteval.results.table import MetricTable

# The scripts share one scope. Each uses only those before it.
_SCRIPTS = (
    *("dom", "numbers", "data", "view", "parts", "names", "controls", "table"),
    *("series", "scales", "drawing", "pointer", "chart"),
    *("missing", "best", "sidebar", "curves", "ranking", "runs", "categories", "findings"),
    *("examples", "main"),
)
_STYLES = ("page", "controls", "tables", "charts", "print")


@cache
def _assets() -> dict[str, str]:
    def read(name: str) -> str:
        return files(__package__).joinpath("assets", name).read_text(encoding="utf-8")

    return {
        "page": read("page.html"),
        "style": "\n".join(read(f"{name}.css") for name in _STYLES),
        "script": "\n".join(read(f"{name}.js") for name in _SCRIPTS),
    }


def inputs_key(project: Project, table: MetricTable) -> str:
    """A digest of what the page shows and the ranking tables do not."""
    checkpoints = (status.checkpoint for status in table.trained)
    each = [(c.record.path, c.tokens, c.is_present, c.is_readable) for c in checkpoints]
    command = project.source.command("run")
    return digest([_assets(), command, str(project.store.output.absolute()), each])


def render(project: Project, ranking: Ranking) -> bytes:
    """Build the page. Users' text goes only into its data, and only our own script may run."""
    assets = _assets()
    script_hash = base64.b64encode(hashlib.sha256(assets["script"].encode()).digest()).decode()
    content = content_of(project, ranking)
    return Template(assets["page"]).substitute(assets | content, hash=script_hash).encode()
