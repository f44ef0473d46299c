"""Usage: python launch.py [--doctor] PLAN_FILE [TIME_LIMIT_IN_MINUTES]

Runs this very copy of ckpteval, also in a conda environment that does not have it installed.
"""

import importlib.util
import logging
import sys
from pathlib import Path


def main() -> int:
    spec = importlib.util.spec_from_file_location(
        "ckpteval", Path(__file__).parents[1] / "__init__.py"
    )
    assert spec and spec.loader
    sys.modules["ckpteval"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["ckpteval"])
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S", stream=sys.stderr)
    logging.getLogger("ckpteval").setLevel(logging.INFO)

    if sys.argv[1] == "--judge":  # the controller's, with the plan on standard input
        from ckpteval.worker.judge_caller import call_judge

        return call_judge()
    if sys.argv[1] == "--doctor":
        from ckpteval.worker.doctor.job import examine_node

        return examine_node(Path(sys.argv[2]))

    from ckpteval.worker.supervisor import supervise

    return supervise(Path(sys.argv[1]), *map(float, sys.argv[2:]))


if __name__ == "__main__":
    sys.exit(main())
