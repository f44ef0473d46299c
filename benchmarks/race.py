"""`ckpteval race` against the plain run, on a small real training. See docs/performance.md."""

import argparse
import json
import shutil
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from measure import Verdicts, ckpteval, describe_machine, measure, read_metrics, write_config

WINDOW, BATCH, STEPS_PER_SAVE, EQUALS = 128, 16, 5, 8


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder of evaluation sets")
    parser.add_argument("--checkpoints", type=int, default=48)
    parser.add_argument("--examples", type=int, default=1000)
    options = parser.parse_args()
    print(describe_machine())
    text = (options.data / "tinyshakespeare/input.txt").read_text()
    held_out, training = text[: options.examples * WINDOW], text[options.examples * WINDOW :]
    verdicts = Verdicts()
    with tempfile.TemporaryDirectory(prefix="ckpteval-race-") as scratch:
        folder = Path(scratch)
        rows = ({"text": held_out[i : i + WINDOW]} for i in range(0, len(held_out), WINDOW))
        (folder / "val.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        last = train(folder / "runs/trained", training, options.checkpoints)
        plain, raced, answer, best = compare(folder, "trained")
        share = answer["examples_scored"] / answer["examples_in_all"]
        detail = f"{plain:.1f} s against {raced:.1f} s, with {share:.1%} of the examples"
        verdicts.at_least(f"{options.checkpoints} checkpoints: speed-up", plain / raced, 3, detail)
        print(f"best step: {best} by the plain run, {answer['best']} by the race")

        # No copy can be dropped, so the race can only cost time.
        for step in range(min(EQUALS, options.checkpoints)):
            shutil.copytree(last, folder / f"runs/equal/checkpoint-{step}")
        plain, raced, _, _ = compare(folder, "equal")
        detail = f"{raced:.1f} s against {plain:.1f} s"
        verdicts.at_most("equal checkpoints: race over plain run", raced / plain, 1, detail)
    return int(answer["best"] != best)


def compare(folder, run):
    """Return the seconds of the plain run and of the race, and what each found."""
    config = {
        "checkpoints": [f"runs/{run}"],
        "tasks": {"val": {"type": "perplexity", "data": "val.jsonl"}},
    }
    plain = measure(ckpteval("run", write_config(folder, f"{run}-plain", **config)), folder)
    question = ("--run", run, "--metric", "val/loss", "--json")
    raced = measure(
        ckpteval("race", write_config(folder, f"{run}-race", **config), *question), folder
    )
    answer = json.loads((folder / "command.log").read_text().splitlines()[-1])
    metrics = read_metrics(folder / f"{run}-plain")
    _, best = min((value, step) for (step, _, name), value in metrics.items() if name == "loss")
    return plain.seconds, raced.seconds, answer, best


def train(run, text, checkpoints):
    """Train a byte-level Llama with a cosine schedule, under which late checkpoints lie close."""
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    symbols = ["<s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(symbols)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>")
    ids = torch.tensor(core.encode(text).ids)
    config = transformers.LlamaConfig(
        vocab_size=len(symbols),
        hidden_size=128,
        intermediate_size=384,
        num_hidden_layers=4,
        num_attention_heads=4,
        max_position_embeddings=2 * WINDOW,
        bos_token_id=0,
        eos_token_id=0,
    )
    model, steps = transformers.LlamaForCausalLM(config), checkpoints * STEPS_PER_SAVE
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    schedule = transformers.get_cosine_schedule_with_warmup(optimizer, steps // 20, steps)
    for step in range(1, steps + 1):
        starts = torch.randint(len(ids) - WINDOW, (BATCH, 1))
        batch = torch.nn.functional.pad(ids[starts + torch.arange(WINDOW)], (1, 0))
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        if step % STEPS_PER_SAVE == 0:
            for part in (model, tokenizer):
                part.save_pretrained(run / f"checkpoint-{step}")
    return run / f"checkpoint-{steps}"


if __name__ == "__main__":
    sys.exit(main())
