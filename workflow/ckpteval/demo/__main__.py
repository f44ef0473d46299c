"""Trains the demo's two tiny runs with the Hugging Face Trainer, on generated sums.

Usage: python -m ckpteval.demo [FOLDER]. It writes runs/ and data/ there, and downloads nothing.
"""

import json
import random
import sys
from pathlib import Path
from typing import Any

LEARNING_RATES = {"lr-high": 3e-3, "lr-low": 5e-4}
STEPS, SAVE_EVERY = 600, 100
_LARGEST = 20


def write_data(folder: Path) -> list[str]:
    """Write the held-out sums and the training texts, and return the training texts."""
    generator = random.Random(0)
    pairs = [(a, b) for a in range(_LARGEST) for b in range(_LARGEST)]
    generator.shuffle(pairs)
    rows = []
    for a, b in pairs[:80]:
        choices = [a + b, *generator.sample([n for n in range(2 * _LARGEST - 1) if n != a + b], 3)]
        generator.shuffle(choices)
        rows.append(
            {"a": a, "b": b, "sum": a + b, "choices": choices, "gold": choices.index(a + b)}
        )
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "sums.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    texts = [f"{a} + {b} = {a + b}" for a, b in pairs[80:]]
    (folder / "train.csv").write_text("".join(f"{line}\n" for line in ["text", *texts]))
    return texts


def make_tokenizer() -> Any:
    from tokenizers import Tokenizer, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    words = ["<s>", "</s>", "<unk>", "+", "=", *map(str, range(2 * _LARGEST))]
    core = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", unk_token="<unk>"
    )


def train(folder: Path, texts: list[str], learning_rate: float) -> None:
    import transformers

    transformers.logging.disable_progress_bar()
    transformers.set_seed(0)
    tokenizer = make_tokenizer()
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=64,
        intermediate_size=192,
        num_hidden_layers=2,
        num_attention_heads=4,
        max_position_embeddings=32,
        bos_token_id=0,
        eos_token_id=1,
    )
    encoded = [[*tokenizer.encode(text), tokenizer.eos_token_id] for text in texts]
    trainer = transformers.Trainer(
        model=transformers.LlamaForCausalLM(config),
        args=transformers.TrainingArguments(
            output_dir=str(folder),
            max_steps=STEPS,
            save_steps=SAVE_EVERY,
            learning_rate=learning_rate,
            weight_decay=1.0,
            per_device_train_batch_size=64,
            disable_tqdm=True,
            report_to="none",
            use_cpu=True,
        ),
        train_dataset=[{"input_ids": ids, "labels": ids} for ids in encoded],
        data_collator=transformers.default_data_collator,
        processing_class=tokenizer,
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()


def main(root: Path) -> None:
    texts = write_data(root / "data/demo")
    for name, learning_rate in LEARNING_RATES.items():
        folder = root / "runs/demo" / name
        if not (folder / f"checkpoint-{STEPS}/trainer_state.json").exists():
            print(f"Training {folder} for {STEPS} steps", flush=True)
            train(folder, texts, learning_rate)


if __name__ == "__main__":
    main(Path(*sys.argv[1:2]))
