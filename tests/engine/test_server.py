"""`model.server`, with a stand-in that has its own implementation of the model, and with faults."""

import json
import os
import re
import shutil
import signal
import sys
from pathlib import Path

import peft
import psutil
import pytest
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from ckpteval.checkpoints.servers import server_digest
from ckpteval.core.errors import UserError
from ckpteval.core.settings import ServerSettings
from ckpteval.worker.loaded_checkpoint import LoadedCheckpoint
from ckpteval.worker.server import backend, process
from support.inprocess import evaluate, open_session
from support.model_server import stand_in
from support.models import SENTENCES, VOCABULARY, hub_model, save_model, text_task
from support.project import ROOT, running, wait_until

SERVER = ROOT / "tests/support/model_server.py"
WRITE = {"type": "generation", "data": "text.jsonl", "prompt": "{{ text }}", "target": "{{ text }}"}
WRITE |= {"max_new_tokens": 20, "stop": ["e", "an"]}
SAMPLE = WRITE | {"temperature": 1, "top_k": 50, "top_p": 0.9, "samples": 2}


def configure(project, server, resources=(), **tasks):
    source = {"path": "runs/*/checkpoint-*", "model": {"server": server}}
    project.configure(checkpoints=[source], tasks=tasks or {"t": WRITE}, resources=dict(resources))


def logged(kind):
    lines = Path("server.jsonl").read_text().splitlines() if os.path.exists("server.jsonl") else []
    return [entry for entry in map(json.loads, lines) if kind in entry]


def living():
    return running(pid for start in logged("pids") for pid in start["pids"])


@pytest.fixture(autouse=True)
def checkpoint(project):
    text_task(project)
    model = save_model("runs/a/checkpoint-1", seed=3)
    yield model
    left = living()
    for each in left:
        each.kill()
    assert not left


@pytest.mark.parametrize("options", [[], ["token_ids"], ["no_stream"]])
def test_greedy_text_equals_the_engines(project, checkpoint, options):
    checkpoint.generation_config.eos_token_id = [1, *range(100, 110)]
    checkpoint.save_pretrained("runs/a/checkpoint-1")
    chat = WRITE | {"chat": True, "stop": [], "max_length": 40}
    configure(project, None, t=WRITE, chat=chat)
    evaluate()
    expected = [project.samples("a", 1, task) for task in ("t", "chat")]
    ends = {line["ended_by"] for lines in expected for line in lines}
    assert ends == {"stop", "end_token", "length"}
    assert any(line["truncated"] for line in expected[1])
    configure(project, stand_in(*options), t=WRITE, chat=chat)
    evaluate()
    assert len(logged("pids")) == 1
    assert [project.samples("a", 1, task) for task in ("t", "chat")] == expected
    assert not list(project.output.glob(".ckpteval/drafts/*"))


def test_one_curve_never_mixes_engines_and_they_never_share_the_device(project, monkeypatch):
    save_model("runs/a/checkpoint-2")
    tasks = {"t": WRITE, "loss": text_task(project), "u": SAMPLE}
    configure(project, None, **tasks)
    evaluate()
    shutil.rmtree("runs/a/checkpoint-2")
    configure(project, stand_in(), **tasks)
    (job,) = evaluate()
    assert [each.tasks for each in job.checkpoints] == [["t", "u"]]
    assert project.states("t") == {1: "done", 2: "stale"}
    assert project.states("t", "reason")[2] == "the server changed, and the checkpoint is gone"
    assert project.states("loss") == {1: "done", 2: "done"}
    assert all(len(set(line["outputs"])) == 2 for line in project.samples("a", 1, "u"))

    checkpoints, loaded_at_start, enter = [], [], LoadedCheckpoint.backend

    def noting(self, **wanted):
        checkpoints.append(self)
        return enter(self, **wanted)

    def starting(command):
        loaded_at_start.append(checkpoints[-1]._model is not None)
        return process.ServerProcess(command)

    monkeypatch.setattr(LoadedCheckpoint, "backend", noting)
    monkeypatch.setattr(backend, "ServerProcess", starting)
    project.write("mine.py", MINE)
    save_model("runs/a/checkpoint-3")
    mine = {"type": "python", "function": "mine.py:evaluate", "select": {"steps": [3]}}
    configure(project, stand_in(), mine=mine, **tasks)
    evaluate()
    assert loaded_at_start == [False]
    assert project.values("mine", "servers") == {3: 0}

    configure(project, None, **tasks)
    (job,) = evaluate()
    assert [each.step for each in job.checkpoints] == [3]
    assert project.all_done()


MINE = """
import psutil

def evaluate(ctx):
    ctx.model
    return {"servers": sum("--faults" in p.cmdline() for p in psutil.Process().children())}
"""


def test_adapters_their_base_and_their_average_are_served(project, checkpoint):
    def texts(server):
        source = {"path": "runs/*/checkpoint-*", "start": "base", "average": {"last": 2}}
        project.configure(checkpoints=[source | {"model": {"server": server}}], tasks={"t": WRITE})
        evaluate()
        return [project.samples(*key, "t") for key in [("a", 0), ("a", 1), ("a", 2), ("a-avg2", 2)]]

    shutil.move("runs/a/checkpoint-1", "base")
    for step in (1, 2):
        base = type(checkpoint).from_pretrained("base")
        lora = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, lora_alpha=32)
        peft.get_peft_model(base, lora).save_pretrained(f"runs/a/checkpoint-{step}")
    expected = texts(None)
    assert len(set(map(str, expected))) == 4
    assert texts(stand_in("token_ids")) == expected
    assert len(logged("pids")) == 4


def test_the_vllm_preset(project, monkeypatch):
    """The flags are those of vLLM's EngineArgs, and the fields those of its CompletionRequest."""
    monkeypatch.setenv("PYTHONPATH", "/our/packages")
    script = f'#!/bin/sh\nexec {sys.executable} {SERVER} "$@" --faults token_ids\n'
    project.write("env/bin/vllm", script).chmod(0o755)
    weights = load_file("runs/a/checkpoint-1/model.safetensors")
    save_file(
        {name: 0 * each for name, each in weights.items()}, "runs/a/checkpoint-1/ema.safetensors"
    )
    server = {"type": "vllm", "executable": "env/bin/vllm", "args": ["--enforce-eager"]}
    configure(project, server, {"gpu": 2}, t=SAMPLE)
    evaluate()
    assert project.all_done()
    (start,) = logged("pids")
    assert re.fullmatch(
        r"serve \S+ --host 127.0.0.1 --port \d+ --dtype float32 --tensor-parallel-size 2 "
        r"--max-model-len 96 --generation-config vllm --gpu-memory-utilization 0.9 "
        r"--enforce-eager --faults token_ids",
        " ".join(start["argv"]),
    )
    assert [name for name in start["files"] if "safetensors" in name] == ["model.safetensors"]
    switched_off = dict.fromkeys(["DO_NOT_TRACK", "VLLM_NO_USAGE_STATS", "HF_HUB_OFFLINE"], "1")
    assert start["environment"] == switched_off | {"VLLM_HOST_IP": "127.0.0.1", "PYTHONPATH": None}
    asked = [each["request"] for each in logged("request") if each["request"]["max_tokens"] == 20]
    assert len({each.pop("seed") for each in asked}) == 12
    assert asked[0].pop("prompt")[0] == 0
    assert asked[0] == {
        "model": "tiny",
        "max_tokens": 20,
        "temperature": 1,
        "top_p": 0.9,
        "top_k": 50,
        "n": 1,
        "min_p": 0,
        "presence_penalty": 0,
        "frequency_penalty": 0,
        "repetition_penalty": 1,
        "stop": [],
        "stop_token_ids": [1],
        "return_token_ids": True,
        "stream_interval": 8,
        "stream": True,
        "stream_options": {"include_usage": True},
    }


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("no_start", "exited with status 1 before it was ready.*no room for the cache"),
        ("dies", "was killed by SIGKILL while it generated.*illegal memory access"),
        ("no_seed", "ignores `seed`: its texts vary"),
        ("adds_bos", "read 9 tokens of a prompt that has 8"),
        slow("never_ready", "was not ready on port .* after 2 s"),
        slow("stalls", "stalled: it sent nothing for 2 s"),
        slow("refuses", "status 400.*prompt must be a string"),
        slow("breaks_off", "did not finish a text"),
        slow("always_greedy", "ignores `temperature`: at 2, it still writes the greedy text"),
        slow("always_samples", "ignores `temperature`: at 0, its texts vary"),
        slow("one_seed", "ignores `seed`: its texts never vary"),
        slow("no_top_k", "ignores `top_k`"),
        slow("no_top_p", "ignores `top_p`"),
        slow("longer", "ignores max_tokens"),
        slow("shorter", "cut a text off after 3 of 6 tokens"),
    ],
)
def test_a_faulty_server_fails_only_what_it_was_to_write(project, fault, said):
    limit = {"never_ready": {"start_timeout": 2}, "stalls": {"timeout": 2}}.get(fault, {})
    configure(project, stand_in(fault, **limit), t=SAMPLE, loss=text_task(project))
    evaluate()
    assert (project.states("t"), project.states("loss")) == ({1: "failed"}, {1: "done"})
    assert re.search(said, project.states("t", "reason")[1], re.DOTALL)


def test_a_server_that_other_machines_could_reach_is_refused(project, monkeypatch):
    addresses = ("127.0.0.1", "::1", "::ffff:127.0.0.1", "0.0.0.0", "::", "10.0.0.7")
    assert list(map(process._is_loopback, addresses)) == [True] * 3 + [False] * 3
    monkeypatch.setattr(process, "_is_loopback", lambda address: False)  # tests open no such port
    configure(project, stand_in())
    evaluate()
    assert "the server listens on 127.0.0.1" in project.states("t", "reason")[1]
    assert not logged("request")


def test_thinking_that_ends_in_a_special_token_needs_token_ids(project):
    configure(project, stand_in(), t=WRITE | {"thinking": "<s>"})
    evaluate()
    assert "leaves <s> out of its text" in project.states("t", "reason")[1]


def test_sentencepiece_text_starts_as_the_engines_does(project):
    words = ["a", *(f"▁w{number}" for number in range(VOCABULARY - 3))]
    core = Tokenizer(models.WordLevel({w: i for i, w in enumerate(["<s>", "</s>", *words])}, "a"))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    core.normalizer = normalizers.Replace("b", "w7")
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>")
    tokenizer.save_pretrained("runs/a/checkpoint-1")
    texts = []
    for server in (None, stand_in()):
        configure(project, server)
        evaluate()
        texts.append([line["output"] for line in project.samples("a", 1, "t")])
    assert texts[0][0].startswith("w")
    assert texts[0] == texts[1]


@pytest.mark.parametrize(
    ("server", "said"),
    [
        ("sglang", "vllm"),
        ({}, "give either `type: vllm` or a `command`"),
        ({"command": ["serve", "{{ model }}"]}, "must pass {{ port }}"),
        ({"command": ["serve", "{{ model }}", "{{ prot }}"]}, 'model.server uses "prot"'),
        ({"type": "vllm", "args": ["--port=80"]}, "ckpteval sets --port"),
    ],
)
def test_mistakes_show_before_any_job(project, server, said):
    configure(project, server)
    with pytest.raises(UserError, match=re.escape(said)):
        open_session(read_only=True)


def test_a_missing_program_is_named(project):
    configure(project, {"type": "vllm", "executable": "no/vllm"})
    evaluate()
    assert '"no/vllm" is neither on the job\'s PATH nor a file' in project.states("t", "reason")[1]


def test_only_vllms_arguments_that_change_the_model_generate_again():
    def key(*args):
        return server_digest(ServerSettings(type="vllm", args=args))

    assert key() == key("--gpu-memory-utilization", 0.8, "--enforce-eager", "--max_num_seqs=8")
    assert key("-tp", "2", "--quantization", "fp8") == key("--quantization", "fp8") != key()
    assert key("--enforce-eager", "-q", "fp8") != key("--enforce-eager", "-q", "awq")


def test_editing_the_servers_script_generates_again(project):
    script = f'#!/bin/sh\nexec {sys.executable} {SERVER} "$1" --port "$2"\n'
    project.write("serve.sh", "#!/bin/sh\nexit 3\n").chmod(0o755)
    configure(project, {"command": ["serve.sh", "{{ model }}", "{{ port }}"]})
    evaluate()
    assert project.states("t") == {1: "failed"}
    project.write("serve.sh", script)
    evaluate()
    assert project.all_done()
    assert not evaluate()


@pytest.mark.slow
def test_the_server_ends_when_all_of_the_job_is_killed(project):
    configure(project, stand_in("stalls", "stubborn"))
    run = project.start("ckpteval", "run", "--cores", "1")
    wait_until(lambda: any(each["request"]["max_tokens"] == 20 for each in logged("request")), 200)
    assert len(living()) == 2
    family = [psutil.Process(run.pid), *psutil.Process(run.pid).children(recursive=True)]
    ours = [each for each in family if each not in living() and "python" in each.exe()]
    for number in (signal.SIGSTOP, signal.SIGKILL):  # so that none can clean up after another
        for each in ours:
            each.send_signal(number)
    wait_until(lambda: not living(), 20)


@pytest.mark.slow
def test_llama_server_writes_the_engines_greedy_text(project, monkeypatch):
    folder = os.environ.get("CKPTEVAL_TEST_LLAMA_CPP", "/nowhere")
    if not os.path.isdir(folder):
        pytest.skip("CKPTEVAL_TEST_LLAMA_CPP names no llama.cpp; `make test-slow` installs one")
    # Its converter is to find our Python, which has torch.
    monkeypatch.setenv("PATH", f"{project.environment['PATH']}:{folder}/bin")
    shutil.rmtree("runs")
    shutil.copytree(hub_model("HuggingFaceTB/SmolLM2-135M-Instruct"), "runs/a/checkpoint-1")
    page = (ROOT / "docs/models.md").read_text()
    project.write("serve.sh", re.search(r"```sh\n(.*?)```", page, re.DOTALL)[1]).chmod(0o755)
    server = {
        "command": json.loads(re.search(r'serve\.sh, (".*")\]', page).expand(r'["./serve.sh", \1]'))
    }
    questions = ["What is 2 + 2?", "Say 'Grüße' and add an emoji."]
    project.write_rows("text.jsonl", [{"text": text} for text in (*SENTENCES, *questions)])
    plain = WRITE | {"max_new_tokens": 24, "stop": [".", "\n\n"]}
    tasks = {"plain": plain, "chat": plain | {"chat": True, "stop": []}}
    configure(project, None, **tasks)
    evaluate()
    expected = {name: project.samples("a", 1, name) for name in tasks}
    configure(project, server, sampled=SAMPLE | {"limit": 2, "stop": []}, **tasks)
    (job,) = evaluate()
    assert len(job.checkpoints[0].tasks) == 3
    assert project.all_done(), project.table("status")
    assert {name: project.samples("a", 1, name) for name in tasks} == expected
    assert all(len(set(line["outputs"])) == 2 for line in project.samples("a", 1, "sampled"))
