"""The model and the two evaluations of hypernetwork.yaml."""

import functools
import json
from collections import Counter
from pathlib import Path

import torch
import transformers


class HyperNetwork(torch.nn.Module):
    """From a document's mean embedding to a low-rank change of the last hidden state."""

    def __init__(self, width, rank):
        super().__init__()
        self.head = torch.nn.Linear(width, 2 * rank * width)

    def forward(self, embeddings):
        return self.head(embeddings.mean(0)).view(2, -1, embeddings.shape[1])


def build(run_args):
    config = transformers.AutoConfig.from_pretrained(run_args["model_name_or_path"])
    return HyperNetwork(config.hidden_size, run_args["lora_r"])


@functools.cache  # a job imports this file once, so its checkpoints share the base
def load_base(name, device):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return model.to(device).eval(), transformers.AutoTokenizer.from_pretrained(name)


def adapted_rows(ctx):
    """Each row, with the base model while it has that row's LoRA."""
    base, tokenizer = load_base(ctx.run_args["model_name_or_path"], ctx.device)
    for line in Path(ctx.options["data"]).read_text().splitlines():
        row = json.loads(line)
        document = torch.tensor(tokenizer.encode(row["document"]), device=ctx.device)
        down, up = ctx.model(base.get_input_embeddings()(document))

        def add_lora(layer, inputs, down=down, up=up):
            return (inputs[0] + inputs[0] @ down.T @ up,)

        with base.get_output_embeddings().register_forward_pre_hook(add_lora):
            yield row, base, tokenizer


@torch.no_grad()
def teacher_forced(ctx):
    scores = {"loss": [], "token_acc": [], "prefix_acc": []}
    for row, base, tokenizer in adapted_rows(ctx):
        question = tokenizer.encode(row["question"])
        answer = tokenizer.encode(" " + row["answer"], add_special_tokens=False)
        ids = torch.tensor([question + answer], device=ctx.device)
        logits, targets = base(ids).logits[0, len(question) - 1 : -1], ids[0, len(question) :]
        right = (logits.argmax(1) == targets).float()
        scores["loss"].append(torch.nn.functional.cross_entropy(logits, targets))
        scores["token_acc"].append(right.mean())
        scores["prefix_acc"].append(right.cumprod(0).mean())
    return scores


@torch.no_grad()
def generative(ctx):
    scores = []
    with (ctx.output_dir / "answers.jsonl").open("w") as answers:
        for row, base, tokenizer in adapted_rows(ctx):
            ids = torch.tensor([tokenizer.encode(row["question"])], device=ctx.device)
            written = base.generate(
                ids, max_new_tokens=ctx.options["max_new_tokens"], do_sample=False, pad_token_id=0
            )
            text = tokenizer.decode(written[0, ids.shape[1] :], skip_special_tokens=True)
            answers.write(json.dumps({"question": row["question"], "answer": text}) + "\n")
            ours, theirs = (Counter(each.lower().split()) for each in (text, row["answer"]))
            scores.append(2 * (ours & theirs).total() / (ours.total() + theirs.total()))
    return {"f1": scores}
