"""Writes the files in expected/ by running `ckpteval run` from the given checkout.

    PYTHONPATH=tests python tests/golden/regenerate.py path/to/checkout

Give it the commit that test_golden.py names, for example after adding a case.
"""

import contextlib
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

EXPECTED = Path(__file__).resolve().parent / "expected"


def main(checkout):
    source = str(checkout.resolve(strict=True) / "workflow")
    sys.path.insert(0, source)
    os.environ |= {"PYTHONPATH": source, "HF_HUB_OFFLINE": "1", "WANDB_MODE": "disabled"}
    os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"
    from golden_project import TABLES, stored_results, write_project

    from support.project import Project

    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        project = Project(Path(folder))
        project.environment["XDG_CACHE_HOME"] = f"{folder}/cache"
        write_project(project)
        print(project.run())
        EXPECTED.mkdir(exist_ok=True)
        for name in TABLES:
            shutil.copy(project.output / f"{name}.csv", EXPECTED)
        results = stored_results(project)
        lines = (json.dumps({"result": name} | each) + "\n" for name, each in results.items())
        (EXPECTED / "results.jsonl").write_text("".join(lines))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
