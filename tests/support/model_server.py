"""A small OpenAI-compatible server for the tests' tiny Llama, in NumPy so that it starts at once.

    model_server.py [serve] FOLDER --port P [--faults NAME...] [any other option]

It appends its start and every request to server.jsonl in the working directory.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file
from tokenizers import Tokenizer


def stand_in(*faults, **settings):
    """Return the `model.server` that runs this file."""
    words = [sys.executable, __file__, "{{ model }}", "--port", "{{ port }}", "--faults"]
    return {"command": [*words, *faults], **settings}


class Llama:
    def __init__(self, folder):
        self.config = json.loads((folder / "config.json").read_text())
        self.weights = load_file(folder / "model.safetensors")
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))

    def next_logits(self, ids):
        config, weights, n = self.config, self.weights, len(ids)
        width, heads = config["head_dim"], config["num_attention_heads"]
        speeds = config["rope_parameters"]["rope_theta"] ** (-np.arange(0, width, 2) / width)
        angles = np.tile(np.outer(np.arange(n), speeds), 2)

        def normed(x, name):
            spread = np.sqrt((x * x).mean(-1, keepdims=True) + config["rms_norm_eps"])
            return x / spread * weights[f"{name}.weight"]

        def turned(x):
            first, second = np.split(x, 2, axis=-1)
            return x * np.cos(angles) + np.concatenate([-second, first], -1) * np.sin(angles)

        def by_head(x):
            own = x.reshape(n, -1, width).swapaxes(0, 1)
            return own.repeat(heads // len(own), axis=0)

        x = weights["model.embed_tokens.weight"][ids]
        for layer in (f"model.layers.{i}" for i in range(config["num_hidden_layers"])):
            h = normed(x, f"{layer}.input_layernorm")
            q, k, v = (by_head(h @ weights[f"{layer}.self_attn.{c}_proj.weight"].T) for c in "qkv")
            scores = turned(q) @ turned(k).swapaxes(1, 2) / np.sqrt(width)
            seen = softmax(np.where(np.tri(n, dtype=bool), scores, -np.inf)) @ v
            x = (
                x
                + seen.swapaxes(0, 1).reshape(n, -1) @ weights[f"{layer}.self_attn.o_proj.weight"].T
            )
            h = normed(x, f"{layer}.post_attention_layernorm")
            gate, up = (h @ weights[f"{layer}.mlp.{p}_proj.weight"].T for p in ("gate", "up"))
            x = x + (gate / (1 + np.exp(-gate)) * up) @ weights[f"{layer}.mlp.down_proj.weight"].T
        return weights["lm_head.weight"] @ normed(x[-1], "model.norm")


def softmax(x):
    raised = np.exp(x - x.max(-1, keepdims=True))
    return raised / raised.sum(-1, keepdims=True)


def choose(logits, asked, generator):
    if not asked["temperature"]:
        return int(logits.argmax())
    ranked = np.argsort(-logits)[: asked["top_k"] if asked["top_k"] > 0 else None]
    shares = softmax(logits[ranked] / asked["temperature"])
    shares *= shares.cumsum() - shares < asked["top_p"]
    return int(generator.choice(ranked, p=shares / shares.sum()))


def note(**entry):
    with LOCK, open("server.jsonl", "a") as file:
        file.write(json.dumps(entry) + "\n")


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def begin(self, status, kind="application/json"):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.end_headers()

    def do_GET(self):
        self.begin(503 if "never_ready" in FAULTS else 200)
        self.wfile.write(json.dumps({"data": [{"id": "tiny"}]}).encode())

    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        note(request=asked)
        if asked["model"] != "tiny" or "refuses" in FAULTS:
            self.begin(400)
            self.wfile.write(b'{"error": "prompt must be a string"}')
            return
        if asked["max_tokens"] > 6:  # the checks at the start ask for fewer
            if "dies" in FAULTS:
                print("CUDA error: an illegal memory access", flush=True)
                os.kill(os.getpid(), signal.SIGKILL)
            if "stalls" in FAULTS:
                time.sleep(600)
        events = self.events(asked | {k: v for f in FAULTS for k, v in IGNORED.get(f, {}).items()})
        if "no_stream" in FAULTS:
            *pieces, usage = events
            whole = pieces[-1]["choices"][0] | {
                "text": "".join(p["choices"][0]["text"] for p in pieces)
            }
            self.begin(200)
            self.wfile.write(json.dumps(usage | {"choices": [whole]}).encode())
            return
        self.begin(200, "text/event-stream")
        try:
            for event in events:
                self.wfile.write(f"data: {json.dumps(event)}\n\n".encode())
            self.wfile.write(b"data: [DONE]\n\n")
        except ConnectionError:
            pass

    def events(self, asked):
        prompt, new, sent = [0] * ("adds_bos" in FAULTS) + asked["prompt"], [], ""
        generator, reason, told = np.random.default_rng(asked["seed"]), None, 0
        word = MODEL.tokenizer.token_to_id("a")
        while reason is None:
            new.append(choose(MODEL.next_logits(prompt + new), asked, generator))
            is_end = new[-1] in asked["stop_token_ids"]
            reason = "stop" if is_end else "length" if len(new) == asked["max_tokens"] else None
            # Like real servers, it decodes after a word, which keeps SentencePiece's first space.
            text = MODEL.tokenizer.decode([word, *new[: len(new) - is_end]]).removeprefix("a")
            text = text if reason else text.rstrip("\ufffd")  # the next token may complete it
            ids = {"token_ids": new[told:]} if "token_ids" in FAULTS else {}
            if ids and not reason and len(new) % asked["stream_interval"] != 1:
                continue  # like vLLM, it sends the first token and then several at a time
            yield {"choices": [{"text": text[len(sent) :], "finish_reason": reason, **ids}]}
            sent, told = text, len(new)
            if "breaks_off" in FAULTS:
                return
        yield {
            "choices": [],
            "usage": {"prompt_tokens": len(prompt), "completion_tokens": len(new)},
        }


IGNORED = {
    "always_greedy": {"temperature": 0},
    "always_samples": {"temperature": 1},
    "no_seed": {"seed": None},
    "one_seed": {"seed": 1},
    "no_top_k": {"top_k": -1},
    "no_top_p": {"top_p": 1},
    "longer": {"max_tokens": 16},
    "shorter": {"max_tokens": 3},
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("words", nargs="+")
    parser.add_argument("--port", type=int)
    parser.add_argument("--faults", nargs="*", default=[])
    options = parser.parse_known_args()[0]
    FAULTS, LOCK, folder = options.faults, threading.Lock(), Path(options.words[-1])
    pids = [os.getpid()]
    if "stubborn" in FAULTS:  # like vLLM while it starts: it has workers, and ignores SIGTERM
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        pids.append(subprocess.Popen(["sleep", "600"]).pid)
    names = ("DO_NOT_TRACK", "VLLM_NO_USAGE_STATS", "VLLM_HOST_IP", "HF_HUB_OFFLINE", "PYTHONPATH")
    environment = {name: os.environ.get(name) for name in names}
    note(pids=pids, argv=sys.argv[1:], files=sorted(os.listdir(folder)), environment=environment)
    if "no_start" in FAULTS:
        sys.exit("loading\nValueError: no room for the cache")
    MODEL = Llama(folder)
    ThreadingHTTPServer.request_queue_size = 512
    ThreadingHTTPServer(("127.0.0.1", options.port), Handler).serve_forever()
