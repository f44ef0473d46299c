"""The sweep: its checkpoints, and its five tasks written for ckpteval and for lm_eval."""

import gc
import json
from pathlib import Path

import yaml

WINDOW = 1024
ARC_PROMPT = "{{query}}\nAnswer:"
GSM_PROMPT = "Question: {{question}}\nAnswer:"
GSM_NEW_TOKENS = 48
GSM_STOP = ["\n\n", "Question:"]
SAMPLES = 8
SAMPLING = {"temperature": 0.8, "top_k": 50}
LAMBADA_PROMPT = "{{text.rsplit(' ', 1)[0]}}"
LAMBADA_TARGET = "{{text.rsplit(' ', 1)[1]}}"

# ckpteval's metric and lm_eval's, for each task.
COMPARED = {
    "arc": {"acc": "acc", "acc_norm": "acc_norm"},
    "arc_5shot": {"acc": "acc", "acc_norm": "acc_norm"},
    "lambada": {"acc": "acc", "target_perplexity": "perplexity"},
    "wikitext": {"word_perplexity": "word_perplexity", "byte_perplexity": "byte_perplexity"},
    "gsm8k": {"exact_match": "exact_match"},
}


def save_checkpoints(name, run, count, dtype, data, device):
    """The published or random weights, then slightly perturbed copies."""
    import torch
    import transformers

    import shapes

    transformers.logging.disable_progress_bar()
    if name.startswith(shapes.PREFIX):
        model = shapes.random_model(name.removeprefix(shapes.PREFIX), getattr(torch, dtype), device)
        tokenizer = shapes.trained_tokenizer(data, model.config.vocab_size)
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=getattr(torch, dtype))
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    torch.manual_seed(0)
    noise = max(1e-4, torch.finfo(model.dtype).eps)  # any less would be rounded away
    for step in range(1, count + 1):
        for part in (model, tokenizer):
            part.save_pretrained(run / f"checkpoint-{step}")
        with torch.no_grad():
            for weight in model.parameters():
                weight.mul_(1 + noise * torch.randn_like(weight))
    del model, part, weight
    gc.collect()
    torch.cuda.empty_cache()  # the commands that are timed get the whole GPU


class Workload:
    def __init__(self, data, folder, scale=1, arc_rows=200):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        arc = _lines(data / "arc_easy/test.jsonl")
        text = (data / "wikitext2/wiki.test.raw").read_text()
        documents = [
            json.dumps({"text": text[i * 8000 : (i + 1) * 8000]}) for i in range(4 * scale)
        ]
        self.rows = {
            "arc": arc[: arc_rows * scale],
            "arc_5shot": arc[: 40 * scale],
            "arc_shots": arc[-5:],
            "lambada": _lines(data / "lambada/test.jsonl")[: 100 * scale],
            "wikitext": documents,
            "gsm8k": _lines(data / "gsm8k/test.jsonl")[: 16 * scale],
            "gsm8k_shots": _lines(data / "gsm8k/train_head.jsonl")[:3],
        }
        for name, rows in self.rows.items():
            Path(self.file(name)).write_text("\n".join(rows) + "\n")
        for name, task in self._harness_tasks().items():
            (self.folder / f"{name}.yaml").write_text(yaml.safe_dump(task))

    def file(self, name):
        return str(self.folder / f"{name}.jsonl")

    def tasks(self, names=COMPARED):
        arc = {
            "type": "multiple_choice",
            "prompt": ARC_PROMPT,
            "choices": "choices",
            "answer": "gold",
        }
        tasks = {
            "arc": arc,
            "arc_5shot": arc | {"fewshot": {"count": 5, "data": self.file("arc_shots")}},
            "lambada": {"type": "completion", "prompt": LAMBADA_PROMPT, "target": LAMBADA_TARGET},
            "wikitext": {"type": "perplexity"},
            "gsm8k": {
                "type": "generation",
                "prompt": GSM_PROMPT,
                "target": "{{answer}}",
                "fewshot": {"count": 3, "data": self.file("gsm8k_shots")},
                "max_new_tokens": GSM_NEW_TOKENS,
                "stop": GSM_STOP,
            },
        }
        return {n: tasks[n] | {"data": self.file(n), "max_length": WINDOW} for n in names}

    def sampled_task(self):
        """GSM8K with several samples for each row. The peer's task for it is `sampled`."""
        task = self._harness_tasks()["gsm8k"] | {"task": "sweep_sampled", "repeats": SAMPLES}
        task["generation_kwargs"] |= SAMPLING | {"do_sample": True}
        vote = [{"function": "majority_vote"}, {"function": "take_first"}]
        task["filter_list"] = [{"name": "vote", "filter": vote}]
        (self.folder / "sampled.yaml").write_text(yaml.safe_dump(task))
        sampling = SAMPLING | {"samples": SAMPLES, "metrics": [f"maj@{SAMPLES}"]}
        return self.tasks(["gsm8k"])["gsm8k"] | sampling

    def _harness_tasks(self):
        arc = {
            "output_type": "multiple_choice",
            "doc_to_text": ARC_PROMPT,
            "doc_to_choice": "choices",
            "doc_to_target": "gold",
        }
        tasks = {
            "arc": arc,
            "arc_5shot": arc | {"num_fewshot": 5, "shots": "arc_shots"},
            "lambada": {
                "output_type": "loglikelihood",
                "doc_to_text": LAMBADA_PROMPT,
                "doc_to_target": f" {LAMBADA_TARGET}",
            },
            "wikitext": {
                "output_type": "loglikelihood_rolling",
                "doc_to_text": "",
                "doc_to_target": "{{text}}",
            },
            "gsm8k": {
                "output_type": "generate_until",
                "doc_to_text": GSM_PROMPT,
                "doc_to_target": "{{answer}}",
                "generation_kwargs": {
                    "until": GSM_STOP,
                    "max_gen_toks": GSM_NEW_TOKENS,
                    "do_sample": False,
                },
                "num_fewshot": 3,
                "shots": "gsm8k_shots",
            },
        }
        return {name: self._harness_task(name, dict(task)) for name, task in tasks.items()}

    def _harness_task(self, name, task):
        files = {"test": self.file(name)}
        if shots := task.pop("shots", None):
            files["train"] = self.file(shots)
            task |= {"fewshot_split": "train", "fewshot_config": {"sampler": "first_n"}}
        return task | {
            "task": f"sweep_{name}",
            "dataset_path": "json",
            "dataset_kwargs": {"data_files": files, "cache_dir": str(self.folder / "cache")},
            "test_split": "test",
            "metric_list": [{"metric": metric} for metric in COMPARED[name].values()],
        }


def _lines(path):
    return path.read_text().rstrip("\n").split("\n")
