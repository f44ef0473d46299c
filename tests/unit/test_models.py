"""Loading Hugging Face checkpoints: what is repaired, and what fails with its cause."""

import json
import math
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from support.inprocess import evaluate
from support.models import (
    SENTENCES,
    reference_loss,
    save_model,
    text_task,
    tiny_model,
    tiny_tokenizer,
)


@pytest.fixture
def folder(project):
    return project.root / "runs/a/checkpoint-1"


def outcome(project, task=None, metric="loss", **model):
    """The metric's value, or the reason why there is none."""
    project.configure(
        checkpoints=[{"path": "runs", "model": model}], tasks={"t": task or text_task(project)}
    )
    evaluate()
    return (
        project.values("t", metric).get(1)
        or f"{project.states('t')[1]}: {project.states('t', 'reason')[1]}"
    )


def edit_weights(folder, edit):
    save_file(edit(load_file(folder / "model.safetensors")), folder / "model.safetensors")


@pytest.mark.parametrize(
    "rename",
    [
        lambda key: f"_orig_mod.{key}",
        lambda key: f"module._orig_mod.{key}",
        lambda key: key.replace(".mlp.", "._orig_mod.mlp._checkpoint_wrapped_module."),
    ],
)
def test_wrapped_keys_are_repaired(project, folder, rename):
    expected = reference_loss(save_model(folder))
    edit_weights(folder, lambda tensors: {rename(key): value for key, value in tensors.items()})
    assert outcome(project) == pytest.approx(expected)


def test_capped_attention_scores_stay_capped(project, folder):
    sizes = {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8}
    model = tiny_model("gemma2", attn_logit_softcapping=0.05, attn_implementation="eager", **sizes)
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    assert outcome(project) == pytest.approx(reference_loss(model))


@pytest.mark.parametrize("form", ["sharded", "bin", "legacy bin", "tied", "renamed at load"])
def test_every_way_of_saving_gives_the_same_loss(project, folder, form):
    model = {
        "tied": lambda: tiny_model("gpt2"),
        "renamed at load": lambda: tiny_model("gpt_neox", intermediate_size=8),
    }.get(form, tiny_model)()
    model.save_pretrained(folder, max_shard_size="40KB" if form == "sharded" else "1GB")
    tiny_tokenizer().save_pretrained(folder)
    if "bin" in form:
        (folder / "model.safetensors").unlink()
        torch.save(
            model.state_dict(),
            folder / "pytorch_model.bin",
            _use_new_zipfile_serialization=form == "bin",
        )
    assert outcome(project) == pytest.approx(reference_loss(model))


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (
            lambda t: {k: v for k, v in t.items() if k != "lm_head.weight"},
            "1 missing key (lm_head.weight)",
        ),
        (lambda t: t | {"v_head.weight": torch.ones(1)}, "1 unexpected key (v_head.weight)"),
        (
            lambda t: t | {"model.norm.weight": torch.ones(3)},
            "wrongly shaped key (model.norm.weight)",
        ),
        (lambda t: t | {"module.lm_head.weight": torch.ones(1)}, "both with and without"),
        (lambda t: t | {"model.norm.weight": torch.full((32,), math.inf)}, "scores are NaN"),
    ],
)
def test_weights_that_do_not_fit(project, folder, edit, cause):
    save_model(folder)
    edit_weights(folder, edit)
    assert cause in outcome(project)
    assert project.states("t") == {1: "failed"}


def test_a_hole_in_a_torch_file_is_noticed(project, folder):
    torch.save(save_model(folder).state_dict(), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    with open(folder / "pytorch_model.bin", "r+b") as file:
        file.seek(20_000)
        file.write(bytes(500))
    assert "checksum" in outcome(project)


def test_tokenizer_order(project, folder):
    model = save_model(folder, tokenizer=False)
    assert "failed: no tokenizer files" in outcome(project)
    model.config.save_pretrained("base")
    losses = set()
    for index, place in enumerate(["base", "runs/a", folder, "stated"]):
        tokenizer = tiny_tokenizer(texts=(SENTENCES[index],))
        tokenizer.save_pretrained(place)
        losses.add(
            loss := outcome(project, base="base", tokenizer="stated" if place == "stated" else None)
        )
        assert loss == pytest.approx(reference_loss(model, tokenizer))
    assert len(losses) == 4


def test_a_tokenizer_with_no_vocabulary_fails(project, folder):
    tiny_model("gpt2").save_pretrained(folder)
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    assert "has no vocabulary" in outcome(project)


def test_another_models_tokenizer_fails(project, folder):
    tiny_model(vocab_size=100).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    assert "the model knows only 100 tokens" in outcome(project)


def test_bare_weights_take_their_architecture_from_the_base(project, folder):
    expected = reference_loss(save_model(folder))
    shutil.move(folder / "config.json", project.write("base/config.json", ""))
    assert "set model.base" in outcome(project)
    assert outcome(project, base="base") == pytest.approx(expected)


def test_code_named_by_a_config_does_not_run(project, folder):
    save_model(folder)
    (folder / "evil.py").write_text("open('sprung', 'w')")
    (folder / "config.json").write_text(
        json.dumps({"model_type": "evil", "auto_map": {"AutoConfig": "evil.C"}})
    )
    assert "needs code of its own" in outcome(project)
    assert not (project.root / "sprung").exists()


def test_a_model_that_is_not_causal_is_refused(project, folder):
    config = transformers.BertConfig(
        vocab_size=320, hidden_size=8, num_hidden_layers=1, num_attention_heads=1
    )
    transformers.BertForMaskedLM(config).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    assert "needs a language model that writes text" in outcome(project)


def test_a_generation_budget_larger_than_the_window_fails(project, folder):
    save_model(folder)
    task = text_task(project) | {"type": "generation", "prompt": "text", "target": "text"}
    assert (
        "max_new_tokens is 256, which leaves no room for a prompt in the window of 96"
        in outcome(project, task)
    )


def test_a_perplexity_that_overflows_is_inf(project, folder):
    save_model(folder)
    edit_weights(folder, lambda t: t | {"lm_head.weight": t["lm_head.weight"] * 1e4})
    assert outcome(project, metric="perplexity") == math.inf
    view = (project.output / "a/eval-results-1/metrics.json").read_text()
    assert json.loads(view, parse_constant=pytest.fail)["metrics"]["t/perplexity"] == math.inf


def test_conversations_score_the_assistants_turns_only(project, folder):
    model, tokenizer = save_model(folder), tiny_tokenizer()
    turns = [
        ("user", "The cat"),
        ("assistant", "sat on"),
        ("user", "And?"),
        ("assistant", "the mat"),
    ]
    messages = [{"role": role, "content": text} for role, text in turns]
    project.write_rows(
        "chat.jsonl",
        [{"m": messages}, {"m": [messages[0], messages[1] | {"weight": 0}, *messages[2:]]}],
    )
    parts = [
        "<s>[system]\nHi</s>[user]\nThe cat</s>[assistant]\n",
        "sat on</s>",
        "[user]\nAnd?</s>[assistant]\n",
        "the mat</s>",
    ]
    ids = [tokenizer.encode(part, add_special_tokens=False) for part in parts]

    def nats(scored):
        labels = [token if i in scored else -100 for i, part in enumerate(ids) for token in part]
        loss = model(
            torch.tensor([[t for part in ids for t in part]]), labels=torch.tensor([labels])
        ).loss
        return loss.item() * sum(len(ids[i]) for i in scored)

    expected = (nats({1, 3}) + nats({3})) / (len(ids[1]) + 2 * len(ids[3]))
    task = {"type": "completion", "data": "chat.jsonl", "messages": "m", "system": "Hi"}
    assert outcome(project, task) == pytest.approx(expected)
    (folder / "chat_template.jinja").unlink()
    assert "needs a chat template" in outcome(project, task)


def test_a_tokenizer_that_adds_eos_does_not_spoil_a_prompt(project, folder):
    save_model(folder)
    task = text_task(project) | {"type": "completion", "prompt": "Say", "target": "text"}
    expected = outcome(project, task)
    tiny_tokenizer(template="<s> $A </s>").save_pretrained(folder)
    assert outcome(project, task) == pytest.approx(expected)


@pytest.mark.gpu
def test_on_a_gpu_the_saved_precision_is_used_and_memory_is_freed(project, folder):
    model = save_model(folder)
    model.half().save_pretrained(folder)
    assert outcome(project) == pytest.approx(reference_loss(model.float()), rel=0.01)
    assert project.table("metrics")[0]["dtype"] == "float16"
    before = torch.cuda.memory_allocated()
    save_model(project.root / "runs/a/checkpoint-2")
    outcome(project)
    assert torch.cuda.memory_allocated() <= before


@pytest.mark.gpu
def test_a_model_spread_over_two_gpus(project, folder, monkeypatch):
    if torch.cuda.device_count() < 2:
        pytest.skip("one CUDA device")
    placement = {
        "model.embed_tokens": 0,
        "model.rotary_emb": 0,
        "model.layers.0": 0,
        "model.layers.1": 1,
        "model.norm": 1,
        "lm_head": 1,
    }
    monkeypatch.setattr("ckpteval.worker.models.huggingface.device_map", lambda *_: placement)
    expected = reference_loss(save_model(folder))
    assert outcome(project) == pytest.approx(expected, rel=1e-4)


def test_a_template_that_ends_in_a_space_loses_no_token_of_the_reply(project, folder):
    save_model(folder)
    turn = "{{ m.role }}: {{ m.content }}"
    template = f"{{% for m in messages %}}{turn}{{% endfor %}}"
    template += "{% if add_generation_prompt %}assistant: {% endif %}"
    (folder / "chat_template.jinja").write_text(template)
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "the"}]
    project.write_rows("chat.jsonl", [{"m": messages}])
    outcome(project, {"type": "completion", "data": "chat.jsonl", "messages": "m"})
    assert project.samples("a", 1, "t")[0]["tokens"] == len(tiny_tokenizer().tokenize(" the")) == 1
