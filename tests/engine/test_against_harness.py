"""Every built-in task type, through controller and worker, against lm-evaluation-harness."""

import functools
import json
from pathlib import Path

import lm_eval
import pytest
import transformers
import yaml
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

from support.inprocess import evaluate
from support.models import SENTENCES, hub_model, save_model
from support.project import ROOT

WINDOW = 48
ROWS = [
    {
        "q": " ".join(words[:5]),
        "a": " ".join(words[5:7]),
        "options": [" ".join(words[5:]), words[5], "naïve café", f"{words[5]} 123"],
        "gold": index % 4,
        "text": " ".join(SENTENCES[: index + 1] * 2) + "\n" * (index % 2),
    }
    for index, words in enumerate(sentence.split() for sentence in SENTENCES)
]

CHOICE = {
    "type": "multiple_choice",
    "prompt": "Q: {{q}}\nA:",
    "choices": "options",
    "answer": "gold",
}
THEIR_CHOICE = {
    "output_type": "multiple_choice",
    "doc_to_text": "Q: {{q}}\nA:",
    "doc_to_choice": "options",
    "doc_to_target": "gold",
}
WRITE = {
    "type": "generation",
    "prompt": "{{q}}",
    "target": "{{a}}",
    "max_new_tokens": 12,
    "stop": ["e ", "."],
}
THEIR_WRITE = {
    "output_type": "generate_until",
    "doc_to_text": "{{q}}",
    "doc_to_target": "{{a}}",
    "generation_kwargs": {"until": ["e ", "."], "max_gen_toks": 12, "do_sample": False},
}
FIRST = {"num_fewshot": 3, "fewshot_split": "test", "fewshot_config": {"sampler": "first_n"}}
TASKS = {
    "documents": (
        {"type": "perplexity"},
        {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "{{text}}"},
    ),
    "completion": (
        {"type": "completion", "prompt": "{{q}}", "target": "{{a}}"},
        {"output_type": "loglikelihood", "doc_to_text": "{{q}}", "doc_to_target": " {{a}}"},
    ),
    "choice": (CHOICE, THEIR_CHOICE),
    "no_prompt": (CHOICE | {"prompt": ""}, THEIR_CHOICE | {"doc_to_text": ""}),
    "open_space": (
        CHOICE | {"prompt": "{{q}} ", "delimiter": ""},
        THEIR_CHOICE | {"doc_to_text": "{{q}} ", "target_delimiter": ""},
    ),
    "first_shots": (CHOICE | {"fewshot": {"count": 3}}, THEIR_CHOICE | FIRST),
    "random_shots": (
        CHOICE | {"fewshot": {"count": 1, "sampler": "random"}},
        THEIR_CHOICE | {"num_fewshot": 1, "fewshot_split": "test"},
    ),
    "generation": (WRITE, THEIR_WRITE),
    "generation_shots": (WRITE | {"fewshot": {"count": 3}}, THEIR_WRITE | FIRST),
}
THEIR_METRICS = {
    "perplexity": {name: name for name in ("word_perplexity", "byte_perplexity", "bits_per_byte")},
    "completion": {"acc": "acc", "target_perplexity": "perplexity"},
    "multiple_choice": {"acc": "acc", "acc_norm": "acc_norm"},
    "generation": {"exact_match": "exact_match"},
}


def run_harness(project, checkpoint, names, batch_size, **options):
    for name in names:
        ours, theirs = TASKS[name]
        files = {
            "data_files": {"test": str(project.root / "rows.jsonl")},
            "cache_dir": str(project.root / "cache"),
        }
        common = {
            "task": name,
            "dataset_path": "json",
            "dataset_kwargs": files,
            "test_split": "test",
        }
        metrics = [{"metric": metric} for metric in THEIR_METRICS[ours["type"]].values()]
        project.write(
            f"harness/{name}.yaml", yaml.safe_dump(common | theirs | {"metric_list": metrics})
        )
    model = HFLM(
        str(checkpoint), dtype="float32", device="cpu", max_length=WINDOW, batch_size=batch_size
    )
    rolling = model.loglikelihood_rolling

    def after_one_start_token(requests):
        """A deliberate difference: the harness puts a BOS before the one that a tokenizer adds."""
        before, model.add_bos_token = model.add_bos_token, False
        answers = rolling(requests)
        model.add_bos_token = before
        return answers

    model.loglikelihood_rolling = after_one_start_token
    return lm_eval.simple_evaluate(
        model,
        tasks=list(names),
        task_manager=TaskManager(
            include_path=str(project.root / "harness"), include_defaults=False
        ),
        bootstrap_iters=2,
        **options,
    )


def assert_same(project, name, harness):
    kind = TASKS[name][0]["type"]
    for ours, theirs in zip(project.samples("a", 1, name), harness["samples"][name], strict=True):
        answers = theirs["filtered_resps"]
        if kind == "generation":
            assert ours["output"] == answers[0], name
            continue
        expected = answers if kind == "perplexity" else [logprob for logprob, _ in answers]
        logprobs = ours.get("logprobs") or [ours["logprob"]]
        for got, want in zip(logprobs, expected, strict=True):
            assert abs(got - want) <= 1e-4 + 1e-5 * abs(want), name
    for metric, their_name in THEIR_METRICS[kind].items():
        expected = harness["results"][name][f"{their_name},none"]
        assert project.values(name, metric)[1] == pytest.approx(expected, rel=1e-3), (name, metric)


def run_ours(project, names, batch_tokens, fast=True, **more):
    project.write_rows("rows.jsonl", ROWS)
    project.output = project.root / f"results-{batch_tokens}-{fast}"
    project.configure(
        output=project.output.name,
        checkpoints=[{"path": "runs", "model": {"fast": fast}}],
        tasks={
            name: TASKS[name][0] | {"data": "rows.jsonl", "max_length": WINDOW, **more}
            for name in names
        },
        resources={"batch_tokens": batch_tokens},
    )
    evaluate()
    assert {row["state"] for row in project.table("status")} == {"done"}, project.table("status")


def save_shrunk_gpt2(source, folder, size=4096):
    """Keep the trained first and last blocks and the commonest tokens: a fifth of the work."""
    vocabulary = json.loads(Path(source, "vocab.json").read_bytes())
    kept = {token: i for token, i in vocabulary.items() if i < size} | {"<|endoftext|>": size}
    merges = Path(source, "merges.txt").read_text("utf-8").splitlines()[1 : 1 + size - 256]
    tokenizer = transformers.GPT2Tokenizer(vocab=kept, merges=[tuple(m.split()) for m in merges])
    model = transformers.GPT2LMHeadModel.from_pretrained(source)
    table = model.transformer.wte.weight.data
    table[size] = table[-1]
    model.resize_token_embeddings(size + 1)
    del model.transformer.h[1:-1]
    model.config.n_layer = 2
    for config in (model.config, model.generation_config):
        config.bos_token_id = config.eos_token_id = size
    for part in (model, tokenizer):
        part.save_pretrained(folder)


@pytest.mark.parametrize("model", ["distilbert/distilgpt2", "tiny with BOS"])
def test_all_task_types(project, model, caplog):
    checkpoint = project.root / "runs/a/checkpoint-1"
    if "/" in model:
        save_shrunk_gpt2(hub_model(model), checkpoint)
    else:
        save_model(checkpoint)
    project.write_rows("rows.jsonl", ROWS)
    harnesses = [run_harness(project, checkpoint, TASKS, size) for size in (1, 4)]
    for batch_tokens, fast in ((24, True), (1024, True), (200, False)):
        run_ours(project, TASKS, batch_tokens, fast)
        for harness in harnesses:
            for name in TASKS:
                assert_same(project, name, harness)
    assert "not using" not in caplog.text, "the fast paths were to be compared, not a fallback"
    assert "truncated" in project.states("first_shots", "reason")[1]
    stderr = next(
        r["stderr"]
        for r in project.table("metrics")
        if (r["task"], r["metric"]) == ("choice", "acc")
    )
    assert float(stderr) == pytest.approx(harnesses[0]["results"]["choice"]["acc_stderr,none"])


def test_chat_prompts(project):
    checkpoint = project.root / "runs/a/checkpoint-1"
    save_model(checkpoint)
    names = ["choice", "random_shots", "generation"]
    run_ours(project, names, 1024, chat=True, system="Hi.")
    harness = run_harness(
        project, checkpoint, names, 2, apply_chat_template=True, system_instruction="Hi."
    )
    for name in names:
        assert_same(project, name, harness)


def test_gsm8k_example_scores_as_the_harness_does(project, shared_data):
    from lm_eval.api.metrics import exact_match_hf_evaluate
    from lm_eval.filters.extraction import RegexFilter

    from ckpteval.tasks.generation import Generation

    settings = yaml.safe_load((ROOT / "configs/gsm8k.yaml").read_text())["tasks"]["gsm8k"]
    settings["data"] = str(shared_data / "gsm8k/test.jsonl")
    settings["fewshot"]["data"] = str(shared_data / "gsm8k/train_head.jsonl")
    task = Generation.model_validate(settings)
    examples = task.prepare()
    answers = [
        json.loads(line)["answer"] for line in Path(settings["data"]).read_bytes().splitlines()
    ]
    spoilers = [
        str,
        lambda a: a.replace(",", ""),
        lambda a: a + "0",
        lambda a: a + ".",
        lambda a: a.replace("#", ""),
    ]
    outputs = [spoilers[i % 5](answer) for i, answer in enumerate(answers)]

    stored = [{"output": text, "truncated": False} for text in outputs]
    ours = task.summarize(examples, list(map(task.score_again, examples, stored)))

    strict = RegexFilter(regex_pattern=r"#### (\-?[0-9\.\,]+)").apply(
        [[text] for text in outputs], answers
    )
    compare = functools.partial(
        exact_match_hf_evaluate, regexes_to_ignore=[",", r"\$", "(?s).*#### ", r"\.$"]
    )
    theirs = [
        compare([found[0]], [answer])["exact_match"]
        for found, answer in zip(strict, answers, strict=True)
    ]
    assert [sample["exact_match"] for sample in ours.samples] == theirs
    assert ours.metrics["exact_match"].value == pytest.approx(0.6, abs=0.01)
