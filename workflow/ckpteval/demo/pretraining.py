"""Pretrains a tiny byte-level model twice, on Python's manual and source. It downloads nothing."""

import inspect
import json
import random
import re
from collections.abc import Collection
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from ckpteval.core.errors import UserError

_LENGTH = 64
_MODULES = ("argparse", "calendar", "configparser", "logging", "shutil", "tarfile", "textwrap")
_DOCUMENT = 512
_HELD_OUT = 16
_QUESTIONS = 60


def main(root: Path) -> None:
    if taken := [folder for folder in (root / "runs", root / "data") if folder.exists()]:
        raise UserError(f"{taken[0]} exists already", "name a new folder")
    tokenizer = _tokenizer()
    ids = _write_data(root / "data", tokenizer)
    rows = ids[: len(ids) // _LENGTH * _LENGTH].reshape(-1, _LENGTH)
    runs = root / "runs"
    _train(runs / "small-batch", rows, tokenizer, batch=8, saves=range(40, 401, 40), counts=True)
    # The first job is stopped at step 130. The second resumes from step 80, as after a loss spike.
    first, second = runs / "large-batch-1", runs / "large-batch-2"
    _train(first, rows, tokenizer, batch=16, saves=[*range(20, 121, 20), 130])
    resume = first / "checkpoint-80"
    _train(second, rows, tokenizer, batch=16, saves=range(100, 201, 20), resume=resume)


def _tokenizer() -> Any:
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    tokens = ["<s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="<s>")


def _write_data(folder: Path, tokenizer: Any) -> Any:
    """Write the held-out documents as text, as ids and as questions. Return the others' ids."""
    import pyarrow

    def ids_of(documents: list[str]) -> Any:
        return np.concatenate([[0, *ids] for ids in tokenizer(documents)["input_ids"]])

    texts = {
        "prose": "\n".join(import_module("pydoc_data.topics").topics.values()),
        "code": "\n".join(inspect.getsource(import_module(name)) for name in _MODULES),
    }
    chance, training, held_out = random.Random(0), list[str](), list[str]()
    for name, text in texts.items():
        text = re.sub(r" +", " ", text)
        documents = [text[start : start + _DOCUMENT] for start in range(0, len(text), _DOCUMENT)]
        chance.shuffle(documents)
        training += documents[_HELD_OUT:]
        held_out += (own := documents[:_HELD_OUT])
        (folder / "val" / name).mkdir(parents=True)
        with pyarrow.output_stream(folder / "val" / name / "00.jsonl.zst") as file:
            file.write(_json_lines([{"text": each} for each in own]))
        (folder / f"{name}_words.jsonl").write_bytes(_json_lines(_questions(own, chance)))
    ids_of(held_out).astype("<u2").tofile(folder / "val.bin")
    return ids_of(training)


def _questions(documents: list[str], chance: random.Random) -> list[dict[str, Any]]:
    """Ask which of four spellings of the next word is right."""
    places = re.findall(r"(.{15,40}) ([a-z]{5,10})\b", "\n".join(documents))
    rows = []
    for before, word in chance.sample(places, min(len(places), _QUESTIONS)):
        wrong = {"".join(chance.sample(word, len(word))) for _ in range(20)} - {word}
        choices = [word, *chance.sample(sorted(wrong), 3)]
        chance.shuffle(choices)
        rows.append({"before": before, "choices": choices, "gold": choices.index(word)})
    return rows


def _json_lines(rows: list[dict[str, Any]]) -> bytes:
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def _train(
    folder: Path,
    rows: Any,
    tokenizer: Any,
    *,
    batch: int,
    saves: Collection[int],
    counts: bool = False,
    resume: Path | None = None,
) -> None:
    """With `counts`, the Trainer records the tokens that it has seen."""
    import transformers

    class Saver(transformers.TrainerCallback):  # type: ignore[misc]
        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            control.should_save = state.global_step in saves

    print(f"Training {folder} up to step {max(saves)}", flush=True)
    transformers.logging.disable_progress_bar()
    transformers.set_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        max_position_embeddings=_LENGTH,
        bos_token_id=0,
        eos_token_id=0,
    )
    trainer = transformers.Trainer(
        model=transformers.LlamaForCausalLM(config),
        args=transformers.TrainingArguments(
            output_dir=str(folder),
            max_steps=max(saves),
            save_strategy="no",
            learning_rate=5e-3,
            lr_scheduler_type="constant",
            per_device_train_batch_size=batch,
            include_num_input_tokens_seen=counts,
            ignore_data_skip=True,
            data_seed=1 if resume else 0,
            disable_tqdm=True,
            report_to="none",
            use_cpu=True,
        ),
        train_dataset=[{"input_ids": ids, "labels": ids} for ids in rows.tolist()],
        data_collator=transformers.default_data_collator,
        processing_class=tokenizer,
        callbacks=[Saver()],
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train(resume_from_checkpoint=resume and str(resume))
