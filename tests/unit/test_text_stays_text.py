"""Users' texts are neither formulas in a table nor commands to a terminal."""

import json
import re

from ckpteval import read_metrics
from support.inprocess import evaluate

NAMES = ["x\r=3+3", "a\nb", "=1+1", " @SUM(A1)", "\n-1", "'=own", "'tis", 'a,"b"', "n\0l", "\u2028"]
ESCAPE = "\x1b]0;title\x07\x9b2J\u202e"
RAW = re.compile("[\x1b\x07\x9b\u202e]")


def test_names_survive_every_table(project):
    project.write("probe.py", f"def evaluate(ctx):\n    return dict.fromkeys({NAMES!r}, 1.0)")
    project.save(1, run="=r\r=2")
    project.write("runs/=r\r=2/hparams.yaml", json.dumps({name: name for name in NAMES}))
    task = {"type": "python", "function": "probe.py:evaluate", "higher_is_better": True}
    project.configure(tasks={"probe": task})
    evaluate()
    metrics = read_metrics(project.output)
    assert sorted(metrics.metric) == sorted(NAMES) and set(metrics.run) == {"=r\r=2"}
    sizes = {"metrics": len(NAMES), "best": len(NAMES), "summary": 1, "status": 1, "runs": 1}
    for name, size in sizes.items():
        rows = project.table(name)
        assert len(rows) == size
        cells = [cell for row in rows for pair in row.items() for cell in pair]
        assert not [cell for cell in cells if cell.lstrip().startswith(tuple("=+-@"))]


def test_no_escape_sequence_reaches_the_terminal(project):
    run = f"r{ESCAPE}"
    for step in (1, 2, 3):
        project.save(step, run=run)
    project.write(
        "probe.py",
        f"def evaluate(ctx):\n    if ctx.step == 3:\n        raise ValueError({ESCAPE!r})\n"
        f"    return {{{'acc' + ESCAPE!r}: [ctx.step - 1, 1]}}",
    )
    steps = f"{run}@1", f"{run}@2"
    project.configure()
    said = [project.run("--verbose", status=1), project.ckpteval("status", status=None)]
    said += [project.ckpteval("compare", *steps, *more) for more in (["--flips"], ["--json"])]
    assert json.loads(said[-1])[0]["metric"] == f"acc{ESCAPE}"
    said.append(project.ckpteval("compare", "none@1", "none@2", status=1))
    project.write_rows("d.jsonl", [{"text": ESCAPE}])
    project.configure(tasks={"t": {"type": "perplexity", "data": "d.jsonl"}})
    said.append(project.ckpteval("check"))
    for each in said:
        assert not RAW.search(each) and "]0;title" in each, each
    assert r"Evaluating r\x1b]0;title\x07\x9b2J\u202e@" in said[0]


def test_the_training_console_spells_out_what_it_echoes(capsys):
    from ckpteval.training.ranks import Ranks

    Ranks().say(f'ignored "{ESCAPE}"')
    assert capsys.readouterr().err == '[ckpteval] ignored "\\x1b]0;title\\x07\\x9b2J\\u202e"\n'
