"""The example configs, as they are shipped, each on runs of its trainer."""

import importlib.util
import json
import shutil
import wave

import lightning
import peft
import pytest
import torch
from safetensors.torch import save_file

from support import nanogpt, savers
from support.inprocess import evaluate
from support.models import SENTENCES, save_model, tiny_tokenizer, train
from support.project import ROOT

pytestmark = pytest.mark.filterwarnings("ignore")


def example(project, name, code=None):
    """Makes it the project's config, and returns its module."""
    shutil.copytree(ROOT / "configs", "configs", dirs_exist_ok=True)
    shutil.copy(ROOT / f"configs/{name}.yaml", "configs/config.yaml")
    spec = importlib.util.spec_from_file_location("example", f"configs/{code or name}.py")
    module = importlib.util.module_from_spec(spec)
    if code is not False:
        spec.loader.exec_module(module)
    return module


def test_lora(project):
    example(project, "lora", code=False)
    model, tokenizer = save_model("base"), tiny_tokenizer()
    model.name_or_path = "base"
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM"))
    train(project.root / "runs/a", 4, model=model, save_steps=2, logging_steps=2)
    project.write("data/questions.csv", "question,answer\nWho sat?,The cat\n")
    evaluate()
    assert project.all_done()
    prompt, whole = (
        tokenizer.encode("Question: Who sat?\nAnswer:" + end) for end in ("", " The cat")
    )
    labels = torch.tensor([[-100] * len(prompt) + whole[len(prompt) :]])
    losses = project.values("answers", "loss")
    assert losses[4] == pytest.approx(
        model.eval()(torch.tensor([whole]), labels=labels).loss.item(), rel=1e-5
    )
    assert losses[2] != losses[4]
    assert list(project.values("trainer", "loss")) == [2, 4]


def test_lightning(project):
    code = example(project, "lightning", "regressor")

    class Regressor(lightning.LightningModule):
        def __init__(self, width):
            super().__init__()
            self.save_hyperparameters()
            self.net = code.build(self.hparams)

        def training_step(self, x):
            self.log("train_loss", loss := (self.net(x) - x.sin()).square().mean())
            return loss

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.05)

    torch.manual_seed(0)
    model, x = Regressor(width=8), torch.linspace(-3, 3, 200)[:, None]
    saver = lightning.pytorch.callbacks.ModelCheckpoint(monitor="train_loss", save_top_k=2)
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    logger = lightning.pytorch.loggers.CSVLogger(".")
    lightning.Trainer(max_epochs=2, callbacks=[saver], logger=logger, **quiet).fit(
        model, torch.utils.data.DataLoader(x.expand(20, -1, -1))
    )
    evaluate()
    errors = project.values("held_out", "mae")
    assert errors[40] == pytest.approx((model.net(x) - x.sin()).abs().mean().item())
    assert errors[40] < errors[20]
    assert list(project.values("trainer", "train_loss").values()) == pytest.approx(
        [score.item() for score in saver.best_k_models.values()]
    )


def test_nanogpt(project):
    example(project, "nanogpt", code=False)
    project.write("nanoGPT/out/ckpt.pt", "")
    shutil.copy(nanogpt.__file__, "nanoGPT/model.py")
    shutil.copy("configs/nanogpt_build.py", "nanoGPT")
    tiny_tokenizer().save_pretrained("openai-community/gpt2")
    project.write("data/validation.txt", SENTENCES[0][:25])
    ids, expected = torch.tensor([tiny_tokenizer().encode(SENTENCES[0][:25])]), {}
    for step in (250, 500):
        model = nanogpt.GPT(nanogpt.GPTConfig()).eval()
        saved = {
            "model": {f"_orig_mod.{name}": each for name, each in model.state_dict().items()},
            "model_args": vars(model.config),
            "iter_num": step,
            "best_val_loss": torch.tensor(step / 100),
            "config": {"dataset": "openwebtext"},
        }
        torch.save(saved, "nanoGPT/out/ckpt.pt")
        expected[step] = pytest.approx(model(ids[:, :-1], ids[:, 1:])[1].item(), rel=1e-5)
        evaluate()
    assert project.values("validation", "loss") == expected
    assert project.values("trainer", "best_val_loss") == {250: 2.5, 500: 5}


def test_hypernetwork(project):
    code = example(project, "hypernetwork")
    base, tokenizer, run = (
        save_model("base"),
        tiny_tokenizer(),
        project.root / "train_outputs/runs/a",
    )
    savers.doc_to_lora(run)
    (run / "args.yaml").write_text("model_name_or_path: base\nlora_r: 2\n")
    for step, size in ((1, 0.0), (2, 0.5)):
        weights = {
            k: torch.randn_like(v) * size for k, v in code.HyperNetwork(32, 2).state_dict().items()
        }
        torch.save(
            weights | {"hypernet_config": savers.Wrapper(None)},
            run / f"checkpoint-{step}/pytorch_model.bin",
        )
    ids = torch.tensor([tokenizer.encode("Who sat?")])
    own = tokenizer.decode(
        base.generate(ids, max_new_tokens=16, pad_token_id=0)[0, ids.shape[1] :],
        skip_special_tokens=True,
    )
    project.write_rows(
        "data/documents.jsonl", [{"document": SENTENCES[0], "question": "Who sat?", "answer": own}]
    )
    evaluate()
    # With weights of zero, the LoRA leaves the base as it is.
    assert project.values("generative", "f1")[1] == 1 > project.values("generative", "f1")[2]
    whole = torch.tensor([[*ids[0], *tokenizer.encode(f" {own}", add_special_tokens=False)]])
    labels = whole.masked_fill(torch.arange(whole.shape[1]) < ids.shape[1], -100)
    assert project.values("teacher_forced", "loss")[1] == pytest.approx(
        base(whole, labels=labels).loss.item()
    )
    assert (
        json.loads((run / "eval-results-1/generative/files/answers.jsonl").read_text())["answer"]
        == own
    )
    assert (
        "generative/f1" in json.loads((run / "eval-results-2/metrics.json").read_text())["metrics"]
    )


def test_speech(project):
    code = example(project, "speech")
    project.write("training/config.yaml", "model: {samples_per_byte: 200}")
    for step in (100, 200):
        voice = code.Voice(200)
        save_file(voice.state_dict(), project.write(f"training/ckpt/tts/{step}/state.sft", ""))
        project.write("training/ckpt/tts/latest", str(step))
    project.write("data/speech/hello.txt", "hello")
    with wave.open("data/speech/hello.wav", "wb") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
        file.writeframes((voice("hello").detach() * 32767).short().numpy().tobytes())
    evaluate()
    losses = project.values("speech", "spectral_loss")
    assert losses[200] < 0.01 < 0.3 < losses[100]
    said = project.output / "tts/eval-results-200/speech/files/hello.wav"
    assert said.read_bytes() == (project.root / "data/speech/hello.wav").read_bytes()


@pytest.mark.slow
def test_the_demo_shows_models_that_learn(project):
    from ckpteval.demo.__main__ import main

    example(project, "config", code=False)
    main(project.root)
    evaluate()
    best = {}
    for run in ("lr-high", "lr-low"):
        rows = [row for row in project.table("summary") if row["run"] == run]
        for loss in ("train/loss", "answer/loss"):
            values = [float(row[loss]) for row in rows]
            assert len(values) == 6 and values == sorted(values, reverse=True)
        best[run] = max(float(row["write/exact_match"]) for row in rows)
    assert best["lr-high"] > best["lr-low"] > 0.5
