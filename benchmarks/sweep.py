"""ckpteval against a loop over the lm_eval command or, without it, over plain transformers.

docs/performance.md explains the cases. The exit status is 1 if the two disagree on a score.
"""

import argparse
import compileall
import importlib.util
import json
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers

import shapes
from ckpteval.tasks import TASK_TYPES
from ckpteval.tasks.requests import Generated, Likelihood
from ckpteval.worker.engine.matmul import Matmul, time_kernels
from ckpteval.worker.engine.prefix_tree import PrefixTree
from ckpteval.worker.engine.tokenization import Encoder
from ckpteval.worker.evaluation import TaskRequests
from measure import Verdicts, ckpteval, describe_machine, measure, read_metrics, write_config
from workload import COMPARED, SAMPLES, WINDOW, Workload, save_checkpoints

HERE = Path(__file__).resolve().parent
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Bench:
    def __init__(self, options, folder):
        self.options, self.folder = options, folder
        self.verdicts, self.disagreements = Verdicts(), []
        self.workload = Workload(options.data, folder / "tasks")
        self.targets = (6.5, 4)
        if options.peer == "plain" or DEVICE == "cuda":
            self.targets = (1, 1)
        elif (gain := onednn_gain()) >= 1.5:
            self.targets = (9, 5.5)
        if DEVICE == "cpu" and options.peer == "lm_eval":
            print(f"oneDNN multiplies at {gain:.2f} times the rate of torch's default")

    def save(self, model_name, run, count):
        save_checkpoints(model_name, run, count, self.options.dtype, self.options.data, DEVICE)

    def ours(self, name, run, tasks, last=None):
        source = {"path": str(run), "select": {"max": last}, "model": {"dtype": self.options.dtype}}
        config = write_config(self.folder, name, checkpoints=[source], tasks=tasks)
        direct = [sys.executable, HERE / "direct.py", config]
        return measure(direct if self.options.direct else ckpteval("run", config), self.folder)

    def peer(self, name, run, step, workload, tasks):
        """One command of the peer's, whose scores are compared with those of our run `name`."""
        out = self.folder / f"{name}-peer-{step}"
        measured = self._command(run, step, workload, tasks, out)
        metrics = read_metrics(self.folder / name)
        ours = {
            (t, theirs): metrics[step, t, m] for t in tasks for m, theirs in COMPARED[t].items()
        }
        self._compare(f"{name} step {step}", ours, out, workload)
        if "gsm8k" in tasks and self.options.dtype == "float32":  # rounding changes greedy texts
            self._compare_text(name, run, step, next(out.rglob("samples_sweep_gsm8k*")))
        return measured

    def _command(self, run, step, workload, tasks, out):
        checkpoint, dtype = run / f"checkpoint-{step}", self.options.dtype
        if self.options.peer == "plain":
            script = [sys.executable, HERE / "plain_peer.py", checkpoint, workload.folder]
            return measure([*script, DEVICE, dtype, out, *tasks], self.folder)
        return measure(
            [
                *(sys.executable, "-m", "lm_eval", "--model", "hf", "--model_args"),
                f"pretrained={checkpoint},dtype={dtype},max_length={WINDOW}",
                *("--tasks", ",".join(f"sweep_{task}" for task in tasks)),
                *("--include_path", workload.folder, "--batch_size", 8, "--device", DEVICE),
                *("--output_path", out, "--log_samples"),
            ],
            self.folder,
        )

    def _compare(self, label, ours, out, workload):
        theirs = json.loads(next(out.rglob("results*.json")).read_text())["results"]
        for (task, metric), a in ours.items():
            b = theirs[f"sweep_{task}"][f"{metric},none"]
            allowed = 0.005 * b if "perplexity" in metric else 1.001 / len(workload.rows[task])
            if not abs(a - b) <= allowed * (1 if self.options.dtype == "float32" else 10):
                self.disagreements.append(f"{label} {task}/{metric}: {a} != {b}")

    def _compare_text(self, name, run, step, their_file):
        """A small model answers no question, so equal scores alone would show nothing."""
        our_file = self.folder / name / run.name / f"eval-results-{step}/gsm8k/samples.jsonl"
        ours = [json.loads(line)["output"] for line in our_file.open()]
        theirs = [json.loads(line)["resps"][0][0] for line in their_file.open()]
        if (different := sum(a != b for a, b in zip(ours, theirs, strict=True))) > 1:
            self.disagreements.append(f"{name} step {step}: {different} generated texts differ")

    def against_command(self, name, model_name, count, target):
        run = self.folder / f"{name}-run"
        self.save(model_name, run, count)
        ours = self.ours(name, run, self.workload.tasks())
        peers = [
            self.peer(name, run, step, self.workload, COMPARED) for step in range(1, count + 1)
        ]
        total, peak = sum(p.seconds for p in peers), max(p.peak_mb for p in peers)
        what = f"{model_name.split('/')[-1]}, {count} checkpoints"
        self.verdicts.at_least(
            what, total / ours.seconds, target, f"{total:.1f} s / {ours.seconds:.1f} s"
        )
        detail = f"{ours.peak_mb:.0f} MB / {peak:.0f} MB"
        self.verdicts.at_most(
            "  peak host memory, ours / the peer's", ours.peak_mb / peak, 1, detail
        )
        return run, ours

    def case_sweep(self):
        count = self.options.checkpoints
        run, ours = self.against_command("sweep", self.options.model, count, self.targets[0])
        views = (self.folder / "sweep" / run.name).glob("*/metrics.json")
        provenance = [json.loads(view.read_text())["provenance"] for view in views]
        # The jobs run side by side, so a second of one job is a share of a second of the machine.
        jobs = len({each["arc"]["job"] for each in provenance})
        seconds = {
            t: statistics.fmean(p[t]["seconds"] for p in provenance) / jobs for t in COMPARED
        }
        overhead = ours.seconds / count - sum(seconds.values())
        if self.options.peer == "lm_eval":
            self._against_warm_peer(run, seconds, overhead / len(COMPARED))
        needed, peak = (
            weight_flops(run / "checkpoint-1", self.workload),
            matmul_peak(self.options.dtype),
        )
        print(
            f"  start-up and Snakemake: {overhead * count:.1f} s in all. Of the matmul peak "
            f"({peak / 1e9:.0f} GFLOP/s): {needed * count / ours.seconds / peak:.0%} in all, "
            f"{needed / sum(seconds.values()) / peak:.0%} within tasks"
        )

    def _against_warm_peer(self, run, seconds, start_up):
        out = self.folder / "warm.json"
        warm = [sys.executable, HERE / "warm_peer.py", run / "checkpoint-1", self.workload.folder]
        measure([*warm, DEVICE, self.options.dtype, out], self.folder)
        for task, (theirs, size) in json.loads(out.read_text()).items():
            what, ratio = f"  {task}, against a warm lm_eval", theirs / (seconds[task] + start_up)
            detail = f"{theirs:.1f} s at batch {size} / ({seconds[task]:.2f} s + start-up)"
            if task == "wikitext":  # no target, since both do the same multiplications
                self.verdicts.show(what, ratio, detail)
            else:
                self.verdicts.at_least(what, ratio, 2, detail)

    def case_bridge(self):
        """The sweep, with the peer's own task files as one `lm_eval` task."""
        run, steps = self.folder / "bridge-run", range(1, self.options.checkpoints + 1)
        self.save(self.options.model, run, len(steps))
        task = {"type": "lm_eval", "include_path": str(self.workload.folder), "max_length": WINDOW}
        task["tasks"] = [f"sweep_{name}" for name in COMPARED]
        seconds, total = self.ours("bridge", run, {"h": task}).seconds, 0
        metrics = read_metrics(self.folder / "bridge")
        for step in steps:
            out = self.folder / f"bridge-peer-{step}"
            total += self._command(run, step, self.workload, COMPARED, out).seconds
            ours = {
                (t, m): metrics[step, f"h.sweep_{t}", m]
                for t in COMPARED
                for m in COMPARED[t].values()
            }
            self._compare(f"bridge step {step}", ours, out, self.workload)
        detail = f"{total:.1f} s / {seconds:.1f} s"
        self.verdicts.at_least("the sweep as an lm_eval task", total / seconds, 3, detail)

    def case_samples(self):
        """Several samples of a few-shot task, against the peer's `repeats`."""
        run, steps = self.folder / "samples-run", range(1, self.options.checkpoints + 1)
        self.save(self.options.model, run, len(steps))
        seconds = self.ours("samples", run, {"gsm8k": self.workload.sampled_task()}).seconds
        total, ours, theirs = 0, [], []
        for step in steps:
            out = self.folder / f"samples-peer-{step}"
            total += self._command(run, step, self.workload, ["sampled"], out).seconds
            file = self.folder / "samples" / run.name / f"eval-results-{step}/gsm8k/samples.jsonl"
            ours += [text for line in file.open() for text in json.loads(line)["outputs"]]
            file = next(out.rglob("samples_sweep_sampled*"))
            theirs += [text for line in file.open() for text in json.loads(line)["resps"][0]]
        # The random numbers differ, so we can only check that both have written about as much.
        share = len("".join(ours)) / len("".join(theirs))
        if len(ours) != len(theirs) or not 0.8 <= share <= 1.25:
            counts = f"{len(ours)} outputs against {len(theirs)}"
            self.disagreements.append(f"samples: {counts}, with {share:.2f} times the text")
        detail = f"{total:.1f} s / {seconds:.1f} s, with {share:.2f} times the text"
        self.verdicts.at_least(f"{SAMPLES} samples of GSM8K", total / seconds, 3, detail)

    def case_second(self):
        self.against_command("second", self.options.second_model, 2, self.targets[1])

    def case_many(self):
        run, workload = (
            self.folder / "many-run",
            Workload(self.options.data, self.folder / "few", arc_rows=50),
        )
        self.save(self.options.model, run, 32)
        ours = self.ours("many", run, workload.tasks(["arc"]))
        total = 16 * sum(
            self.peer("many", run, step, workload, ["arc"]).seconds for step in (1, 32)
        )
        detail = f"{total:.0f} s (from two) / {ours.seconds:.1f} s"
        self.verdicts.at_least("32 checkpoints, 50 ARC rows", total / ours.seconds, 10, detail)

    def case_scale(self):
        """From two checkpoints, so that on two cores the base runs as many jobs as the others."""
        run = self.folder / "scale-run"
        self.save(self.options.model, run, 20)
        large = Workload(self.options.data, self.folder / "large", scale=10)
        base = self.ours("base", run, self.workload.tasks(), last=2)
        for what, measured in {
            "rows": self.ours("rows", run, large.tasks(), last=2),
            "checkpoints": self.ours("checkpoints", run, self.workload.tasks()),
        }.items():
            detail = f"{measured.seconds:.1f} s / {base.seconds:.1f} s"
            self.verdicts.at_most(
                f"ten times the {what}: time", measured.seconds / base.seconds, 11, detail
            )
            detail = f"{measured.peak_mb:.0f} MB / {base.peak_mb:.0f} MB"
            self.verdicts.at_most(
                f"ten times the {what}: memory", measured.peak_mb / base.peak_mb, 1.5, detail
            )


def onednn_gain():
    """On one thread, as the jobs of a sweep run."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    seconds = time_kernels(torch.float32, 256)
    torch.set_num_threads(threads)
    default = seconds["torch's default"]
    return max((default / each for name, each in seconds.items() if "oneDNN" in name), default=0)


def matmul_peak(dtype):
    size = 2048 if DEVICE == "cpu" else 8192
    left, right = torch.randn(2, size, size, device=DEVICE, dtype=getattr(torch, dtype))
    multiply, times = Matmul(model_bytes=0), []
    for _ in range(12):
        started = time.perf_counter()
        float(multiply(left, right, None)[0, 0])
        times.append(time.perf_counter() - started)
    return 2 * size**3 / min(times)


def weight_flops(checkpoint, workload):
    """Multiplications by weights for one checkpoint, each distinct token once. No attention."""
    encoder = Encoder(transformers.AutoTokenizer.from_pretrained(checkpoint))
    with torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(checkpoint)
        model = transformers.AutoModelForCausalLM.from_config(config)
    head = model.get_output_embeddings().weight.numel()
    body = sum(w.numel() for w in model.parameters() if w.dim() == 2 and w.numel() != head)

    class Counter:
        flops = 0

        def backend(self, **_):
            return self

        def score(self, requests, window):
            trie = encoder.requests(requests, window).trie
            scored = {int(node) for tail in trie.tails for node in tail}
            self.flops += 2 * (body * len(trie) + head * len(scored))
            return [Likelihood(-1.0, 1, 1, False)] * len(requests)

        def generate(self, prompts, decoding, window):
            nodes = len(PrefixTree(encoder.prompts(prompts), [0] * len(prompts)))
            self.flops += 2 * (
                body * nodes + (body + head) * len(prompts) * decoding.max_new_tokens
            )
            return [Generated("", False)] * len(prompts)

    counter = Counter()
    for settings in workload.tasks().values():
        task = TASK_TYPES[settings["type"]].model_validate(settings)
        examples = task.prepare()
        TaskRequests(task, examples).score(range(len(examples)), counter)
    return counter.flops


def main():
    cases = [name.removeprefix("case_") for name in vars(Bench) if name.startswith("case_")]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder of evaluation sets")
    random = ", ".join(shapes.PREFIX + shape for shape in shapes.SHAPES)
    parser.add_argument("--model", default="EleutherAI/pythia-70m", help=f"a Hub id, or {random}")
    parser.add_argument("--second-model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--checkpoints", type=int, default=4)
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    has_harness = importlib.util.find_spec("lm_eval") is not None
    parser.add_argument(
        "--peer", choices=["lm_eval", "plain"], default="lm_eval" if has_harness else "plain"
    )
    parser.add_argument("--cases", nargs="+", choices=cases)
    parser.add_argument("--direct", action="store_true", help="drive the worker without Snakemake")
    options = parser.parse_args()
    if not (options.data / "arc_easy/test.jsonl").exists():
        parser.error(f"{options.data} has no arc_easy/test.jsonl; see docs/performance.md")
    is_random = options.model.startswith(shapes.PREFIX)
    if is_random and options.model.removeprefix(shapes.PREFIX) not in shapes.SHAPES:
        parser.error(f"the random models are {random}")
    if options.peer == "plain" and {"bridge", "samples"} & set(options.cases or ()):
        parser.error("the cases `bridge` and `samples` need lm_eval")
    # The other cases download a model, save dozens of checkpoints, or need the harness.
    options.cases = options.cases or (["sweep"] if is_random or options.peer == "plain" else cases)
    print(describe_machine(), f"and {torch.cuda.get_device_name()}" if DEVICE == "cuda" else "")
    # pip has compiled the peer as it installed it, but does not compile a checkout.
    compileall.compile_dir(HERE.parent / "workflow/ckpteval", quiet=1)
    with tempfile.TemporaryDirectory(prefix="ckpteval-bench-") as folder:
        bench = Bench(options, Path(folder))
        for case in options.cases:
            getattr(bench, f"case_{case}")()
            shutil.rmtree(Path(folder, f"{case}-run"))
    print("\n".join(bench.disagreements) or "Every score agrees with the peer's.")
    return int(bool(bench.disagreements))


if __name__ == "__main__":
    sys.exit(main())
