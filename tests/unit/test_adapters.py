"""PEFT adapters on a base that stays loaded. Expected values are PEFT's own, on a fresh base."""

import logging
import os
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from support.inprocess import evaluate, open_session
from support.models import (
    SENTENCES,
    reference_loss,
    save_model,
    text_task,
    tiny_model,
    tiny_tokenizer,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

KINDS = {
    "plain": {},
    "other targets": {"r": 4, "lora_alpha": 32, "target_modules": ["down_proj", "lm_head"]},
    "dora": {"use_dora": True, "use_rslora": True},
    "biases": {"bias": "all"},
    "pissa": {"init_lora_weights": "pissa"},
    "saved modules": {"modules_to_save": ["lm_head", "norm"]},
    "new tokens": {"modules_to_save": ["embed_tokens", "lm_head"]},
    "new tokens, frozen": {},
}


def save_base(seed=0):
    model = tiny_model(seed=seed, attention_bias=True)
    model.save_pretrained("base")
    tiny_tokenizer().save_pretrained("base")
    return model


def save_adapter(step, kind="plain", config=None):
    """Returns its loss."""
    folder, model, tokenizer = (
        f"runs/a/checkpoint-{step}",
        tiny_model(attention_bias=True),
        tiny_tokenizer(),
    )
    if kind.startswith("new tokens"):
        tokenizer.add_tokens(["river", "baker"])
        tokenizer.save_pretrained(folder)
        model.resize_token_embeddings(len(tokenizer) + 3, mean_resizing=False)
    config = config or peft.LoraConfig(
        **{"r": 2, "target_modules": ["q_proj", "v_proj"]} | KINDS[kind]
    )
    model = peft.get_peft_model(model, config)
    torch.manual_seed(step)
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.2 * torch.randn_like(weight)
    config.base_model_name_or_path = "base"
    model.save_pretrained(folder, save_embedding_layers=kind.endswith("frozen"))
    return pytest.approx(reference_loss(model, tokenizer), rel=1e-5)


def run(project, tasks=None, **model):
    tasks = tasks or {"t": text_task(project)}
    project.configure(checkpoints=[{"path": "runs", "model": model}], tasks=tasks)
    evaluate()
    return project.values("t", "loss") or project.states("t", "reason")[1]


@pytest.mark.parametrize("order", [list(KINDS), list(KINDS)[::-1]])
def test_adapters_share_one_base_and_leave_no_trace_on_it(project, order, caplog):
    caplog.set_level(logging.INFO, "ckpteval")
    base = save_base()
    expected = {step: save_adapter(step, kind) for step, kind in enumerate(order, 1)}
    assert run(project) == expected, project.table("status")
    assert reference_loss(base) not in expected.values()
    assert caplog.text.count("loading the base model") == 1
    assert "prefix trees matched" in caplog.text


def test_users_code_cannot_spoil_the_base(project):
    save_base()
    expected = {step: save_adapter(step) for step in (1, 2)}
    project.write(
        "spoil.py",
        "def evaluate(ctx):\n    for w in ctx.model.parameters():\n        w.data.zero_()\n"
        "    return {'is_peft': int('Peft' in type(ctx.model).__name__)}\n",
    )
    tasks = {"t": text_task(project), "own": {"type": "python", "function": "spoil.py:evaluate"}}
    assert run(project, tasks) == expected
    assert project.values("own", "is_peft") == {1: 1, 2: 1}


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda t: {}, "holds no tensors"),
        (lambda t: {k.replace("layers", "blocks"): v for k, v in t.items()}, "8 missing keys"),
        (lambda t: dict(list(t.items())[1:]), "1 missing key"),
        (lambda t: t | {"base_model.model.x.lora_A.weight": torch.ones(1)}, "1 unexpected key"),
        (lambda t: {k: v[:1] for k, v in t.items()}, "size mismatch"),
        (
            lambda t: t | {"base_model.model.model.embed_tokens.weight": torch.ones(330, 32)},
            "lm_head",
        ),
    ],
)
def test_an_adapter_that_does_not_fit_fails(project, edit, cause):
    save_base()
    save_adapter(1)
    file = "runs/a/checkpoint-1/adapter_model.safetensors"
    save_file(edit(load_file(file)), file)
    assert cause in run(project)


def test_wrapped_names_and_a_config_in_the_runs_folder(project):
    save_base()
    expected = save_adapter(1)
    file = "runs/a/checkpoint-1/adapter_model.safetensors"
    save_file({f"_orig_mod.{k}": v for k, v in load_file(file).items()}, file)
    shutil.move("runs/a/checkpoint-1/adapter_config.json", "runs/a")
    os.utime(file, (0, 0))
    os.utime("runs/a/checkpoint-1/README.md", (0, 0))
    assert run(project) == {1: expected}


def test_results_follow_the_bases_content(project):
    expected = {step: save_adapter(step) for step in (1, 2)}
    assert "set model.base" in run(project)
    save_base()
    assert run(project) == expected
    stored = project.stored()
    shutil.rmtree("runs/a/checkpoint-2")
    shutil.move("base", "moved")
    os.utime("moved/model.safetensors")
    assert run(project, base="moved") == expected
    assert project.stored() == stored
    save_base(seed=1)
    assert run(project)[1] != expected[1]
    assert project.states("t") == {1: "done", 2: "stale"}


def test_a_prompt_adapter_is_not_scored_as_its_base(project):
    base = save_model("base")
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    model = peft.get_peft_model(tiny_model(), config).eval()
    config.base_model_name_or_path = "base"
    model.save_pretrained("runs/a/checkpoint-1", save_embedding_layers=False)
    expected = written(model, "The cat")
    assert expected != written(base, "The cat")
    assert outputs(project, "The cat") == [tiny_tokenizer().decode(expected)]


def written(model, prompt):
    ids = torch.tensor([tiny_tokenizer().encode(prompt)])
    whole = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), max_new_tokens=6)
    return whole[0, ids.shape[1] :].tolist()


def outputs(project, prompt, **model):
    project.write_rows("ask.jsonl", [{"q": prompt, "a": "x"}])
    task = {"type": "generation", "data": "ask.jsonl", "prompt": "q", "target": "a"}
    run(project, {"t": task | {"max_new_tokens": 6, "stop": []}}, **model)
    return [project.samples("a", step, "t")[0]["output"] for step in project.states("t")]


@pytest.mark.parametrize("fast", [True, False])
def test_an_adapters_own_end_tokens_end_its_output_alone(project, fast):
    base = save_base()
    for step in (1, 2, 3):
        save_adapter(1)
        shutil.move("runs/a/checkpoint-1", f"kept/checkpoint-{step}")
    os.rename("kept", "runs/a")
    tokens = written(peft.PeftModel.from_pretrained(base, "runs/a/checkpoint-1"), "The cat")
    decoded = [tiny_tokenizer().decode(tokens[:length]) for length in range(7)]
    first, second, *_ = (at for at in range(1, 6) if tokens[at] not in tokens[:at])
    for end in (second, first):
        ends = f'{{"eos_token_id": [1, {tokens[end]}]}}'
        project.write("runs/a/checkpoint-2/generation_config.json", ends)
        assert outputs(project, "The cat", fast=fast) == [decoded[6], decoded[end], decoded[6]]


@pytest.mark.parametrize("shard_size", ["1GB", "40KB"])
def test_an_adapter_beside_its_base_is_applied(project, shard_size):
    import transformers

    save_base()
    save_adapter(1)
    shutil.rmtree("base")
    own = tiny_model(seed=5, attention_bias=True)
    own.save_pretrained("runs/a/checkpoint-1", max_shard_size=shard_size)
    tiny_tokenizer().save_pretrained("runs/a/checkpoint-1")
    adapted = transformers.AutoModelForCausalLM.from_pretrained("runs/a/checkpoint-1")
    assert reference_loss(adapted) != pytest.approx(reference_loss(own))
    assert run(project, type="hf") == {1: pytest.approx(reference_loss(own))}
    project.configure(checkpoints=["runs"], tasks={"t": text_task(project)})
    evaluate(before_jobs=lambda: shutil.rmtree("runs"))
    assert project.values("t", "loss") == {1: pytest.approx(reference_loss(adapted))}


def test_an_adapter_beside_the_trainers_own_state_dict_goes_on_its_named_base(project):
    save_base()
    expected = save_adapter(1)
    torch.save({}, "runs/a/checkpoint-1/pytorch_model.bin")
    assert run(project) == {1: expected}


@pytest.mark.parametrize(
    ("folders", "path"),
    [
        (["sft"], "runs"),
        (["adapter_model"], "runs/*/checkpoint-*"),
        (["sft", "ref"], "runs"),
        (["b", "a"], "runs/*/checkpoint-*/b"),
        (["lora_r16"], "runs/*/*/*/adapter_model.safetensors"),
    ],
)
def test_an_adapter_in_a_subfolder_goes_with_the_trainers_files(project, folders, path):
    save_base()
    losses = []
    for step, folder in enumerate(folders, 2):
        losses.append(save_adapter(step, "new tokens"))
        shutil.move(f"runs/a/checkpoint-{step}", f"runs/a/checkpoint-1/{folder}")
        for file in project.root.glob(f"runs/a/checkpoint-1/{folder}/tokenizer*"):
            file.replace(file.parent.parent / file.name)
    torch.save({"lr": 1}, "runs/a/checkpoint-1/training_args.bin")
    project.configure(checkpoints=[path], tasks={"t": text_task(project)})
    evaluate()
    assert "has not written trainer_state.json" in project.states("t", "reason")[1]
    project.write("runs/a/checkpoint-1/trainer_state.json", '{"global_step": 1}')
    evaluate(before_jobs=lambda: shutil.rmtree("runs"))
    assert project.values("t", "loss") == {1: losses[0]}


@pytest.mark.parametrize("model", [{}, {"base": "base"}])
def test_a_lone_lora_file_is_refused_with_its_format_named(project, model):
    save_base()
    os.makedirs("runs/a/checkpoint-1")
    tensors = {"layers.0.attention.wq.lora_A.weight": torch.ones(2, 32)}
    save_file(tensors, "runs/a/checkpoint-1/lora.safetensors")
    assert "mistral-finetune" in run(project, **model)


def test_an_adapter_that_brings_a_classifiers_head(project):
    import transformers

    save_model("base")
    model = transformers.AutoModelForSequenceClassification.from_pretrained("base", num_labels=3)
    model = peft.get_peft_model(
        model, peft.LoraConfig(task_type="SEQ_CLS", init_lora_weights=False)
    )
    model.save_pretrained("runs/a/checkpoint-1", save_embedding_layers=False)
    project.write_rows("rows.jsonl", [{"text": t, "y": i % 3} for i, t in enumerate(SENTENCES)])
    task = {"type": "classification", "data": "rows.jsonl", "text": "text", "label": "y"}
    losses = [
        model.eval()(
            torch.tensor([tiny_tokenizer().encode(t)]), labels=torch.tensor([i % 3])
        ).loss.item()
        for i, t in enumerate(SENTENCES)
    ]
    assert run(project, {"t": task}) == {1: pytest.approx(sum(losses) / len(losses), rel=1e-5)}


def test_a_model_beside_an_adapter_may_be_merged_and_that_is_said(project):
    save_base()
    expected = save_adapter(1)
    folder = "runs/a/checkpoint-1"
    trained = peft.PeftModel.from_pretrained(tiny_model(attention_bias=True), folder)
    trained.merge_and_unload().save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    for kind, is_said in ((None, True), ("peft", False), ("hf", False)):
        assert (run(project, type=kind) == {1: expected}) == (kind == "hf")
        assert ("already merged" in str(open_session(read_only=True).snapshot.warnings)) == is_said


def test_trained_weights_that_peft_does_not_read_are_named(project):
    save_base()
    expected = save_adapter(1)
    torch.save({"model.norm.weight": torch.ones(32)}, "runs/a/checkpoint-1/non_lora_trainables.bin")
    assert run(project) == {1: expected}
    (warning,) = open_session(read_only=True).snapshot.warnings
    assert "non_lora_trainables.bin: the weights in this file are not applied" in warning
