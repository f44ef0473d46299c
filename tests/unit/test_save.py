"""`ckpteval save`. Each folder is judged by what plain transformers makes of it."""

import json
import os
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from test_peft_methods import (
    METHODS,
    WITH_NEW_TOKENS,
    fresh_base,
    loss_by_peft,
    save_base,
    trained,
)

from ckpteval.core.errors import UserError
from support.inprocess import evaluate, open_session
from support.models import (
    CHAT_TEMPLATE,
    reference_loss,
    save_model,
    text_task,
    tiny_model,
    tiny_tokenizer,
)
from support.project import snapshot
from support.saved import loss_of, save

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def configure(project, model=None, **more):
    source = {"path": "runs", "settle": 0, "model": model or {}}
    project.configure(checkpoints=[source], tasks={"t": text_task(project)}, **more)


@pytest.mark.slow
def test_the_command_saves_the_best_from_the_hold_beside_a_controller(project):
    losses = {n: reference_loss(save_model(f"runs/a/checkpoint-{n}", seed=n)) for n in (1, 2, 3)}
    best = min(losses, key=losses.get)
    configure(project, primary="t/loss", hold={"keep_best": 1})
    evaluate()
    shutil.rmtree("runs/a")
    session = open_session()
    before = snapshot(project.output)
    text = project.ckpteval("save", "a@best", "out/best")
    assert snapshot(project.output) == before
    session.close()
    assert text.strip() == f"Wrote a@{best} to out/best, in float32."
    assert loss_of("out/best") == losses[best]
    assert os.listdir("out") == ["best"]
    assert transformers.AutoTokenizer.from_pretrained("out/best").chat_template == CHAT_TEMPLATE
    worst = max(losses, key=losses.get)
    with pytest.raises(UserError, match=f"(?s)checkpoint-{worst} is gone.*saved is a@{best}"):
        save(f"a@{worst}", "other")


def test_a_trainers_checkpoint_is_copied_without_its_training_state(project, trainer_run):
    shutil.copytree(trainer_run, "runs/a")
    configure(project, references={"fixed": "runs/a/checkpoint-2"})
    for label, step in {"a@latest": 6, "a@4": 4, "fixed": 2}.items():
        save(label, f"out/{step}")
        original = Path(f"runs/a/checkpoint-{step}/model.safetensors")
        assert Path(f"out/{step}/model.safetensors").read_bytes() == original.read_bytes()
    assert sorted(os.listdir("out/6")) == [
        *("chat_template.jinja", "config.json", "generation_config.json", "model.safetensors"),
        *("tokenizer.json", "tokenizer_config.json"),
    ]
    assert not project.output.exists()


def test_bare_weights_keep_their_dtype_and_get_the_bases_configs(project):
    model = tiny_model(tie_word_embeddings=True).bfloat16()
    model.config.save_pretrained("base")
    tiny_tokenizer().save_pretrained("base")
    # transformers loads this, and refuses to save it.
    project.write("base/generation_config.json", '{"temperature": 0.6, "eos_token_id": [1, 7]}')
    os.makedirs("runs/a")
    weights = {f"_orig_mod.{name}": each for name, each in model.state_dict().items()}
    torch.save({"model": weights}, "runs/a/step_1.pt")
    configure(project, {"base": "base"})
    evaluate()
    assert "`--dtype float32`" in save("a@1", "out")[1]
    loaded = transformers.AutoModelForCausalLM.from_pretrained("out")
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    generation = loaded.generation_config
    assert (generation.temperature, generation.eos_token_id) == (0.6, [1, 7])
    assert save("a@1", "wide", "float32") == ["Wrote a@1 to wide, in float32."]
    assert loss_of("wide") == project.values("t", "loss")[1]


# These act on the input, or add layers.
UNMERGED = {
    *("ADAPTION_PROMPT", "CARTRIDGE", "CPT", "P_TUNING", "PREFIX_TUNING", "PROMPT_TUNING"),
    *("SHADOW", "activated", "prefix with projection"),
}


@pytest.mark.slow
def test_every_peft_method_is_merged_or_refused(project):
    save_base(attention_bias=True, mlp_bias=True)
    configure(project)
    wrong, refused = [], set()
    for name, (method, settings) in METHODS.items():
        trained(fresh_base(), method, settings).save_pretrained("runs/a/checkpoint-1")
        try:
            save("a@1", "out")
        except UserError as error:
            assert "cannot be merged" in str(error)
            refused.add(name)
        else:
            wrong += [name] * (loss_of("out") != loss_by_peft("runs/a/checkpoint-1").expected)
            shutil.rmtree("out")
        shutil.rmtree("runs")
    assert (wrong, refused) == ([], UNMERGED)
    assert not list(project.root.glob(".partial-*"))


@pytest.mark.parametrize(("method", "settings"), WITH_NEW_TOKENS)
def test_adapters_with_new_tokens_on_tied_embeddings(project, method, settings):
    save_base(tie_word_embeddings=True)
    tokenizer, folder = tiny_tokenizer(), "runs/a/checkpoint-1"
    tokenizer.add_tokens(["river", "baker"])
    tokenizer.save_pretrained(folder)
    model = trained(fresh_base(len(tokenizer)), method, settings)
    model.save_pretrained(folder, save_embedding_layers=True)
    configure(project)
    save("a@1", "out")
    assert loss_of("out") == loss_by_peft(folder, tokenizer, len(tokenizer)).expected


def test_a_merged_adapter_is_the_model_that_was_scored(project):
    tiny_model().bfloat16().save_pretrained("base")
    tiny_tokenizer().save_pretrained("base")
    model = trained(fresh_base().float(), "LORA", {"target_modules": "all-linear"})
    model.save_pretrained("runs/a/checkpoint-1")
    project.write("runs/a/checkpoint-1/generation_config.json", '{"eos_token_id": [1, 9]}')
    configure(project)
    assert save("a@1", "first") == ["Wrote a@1 to first, in bfloat16."]
    evaluate()
    assert save("a@1", "out") == ["Wrote a@1 to out, in float32."]
    assert loss_of("out") == project.values("t", "loss")[1]
    assert json.loads(Path("out/generation_config.json").read_text())["eos_token_id"] == [1, 9]
    assert not Path("out", peft.utils.CONFIG_NAME).exists()


def test_nothing_is_overwritten_or_left_half_written(project):
    save_model("runs/a/checkpoint-1")
    configure(project)
    project.write("full/notes.txt", "mine")
    for taken in ("full", "full/notes.txt"):
        with pytest.raises(UserError, match="overwrites nothing"):
            save("a@1", taken)
    with pytest.raises(UserError, match="cannot be written"):
        save("a@1", "full/notes.txt/out")
    with pytest.raises(UserError, match=r"(?s)a has no step 5.*nearest are 1"):
        save("a@5", "out")
    with pytest.raises(UserError, match="must look like RUN@STEP"):
        save("a", "out")
    weights = load_file(path := "runs/a/checkpoint-1/model.safetensors")
    del weights["model.norm.weight"]
    save_file(weights, path)
    with pytest.raises(UserError, match=r"a@1 cannot be saved.*missing key \(model.norm.weight"):
        save("a@1", "full/out", "bfloat16")
    assert os.listdir("full") == ["notes.txt"]


def test_a_factorys_own_module_is_refused(project):
    project.write("net.py", "import torch\ndef build(args):\n    return torch.nn.Linear(2, 2)\n")
    os.makedirs("runs/a")
    torch.save(torch.nn.Linear(2, 2).state_dict(), "runs/a/step_1.pt")
    configure(project, {"factory": "net.py:build"})
    with pytest.raises(UserError, match="the model is a Linear, which transformers cannot load"):
        save("a@1", "out")
