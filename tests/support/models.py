"""Tiny real models and tokenizers, and reference values computed without ckpteval."""

import copy
import functools
import os
import subprocess
import sys

import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

transformers.logging.disable_progress_bar()

SENTENCES = [
    "The cat sat on the mat and looked at the door.",
    "A small dog ran across the wide green field.",
    "Rain fell all night, and the river rose by morning.",
    "She opened the old book and began to read aloud.",
    "Two plus two is four, and three plus three is six.",
    "The baker sold bread before the sun came up.",
]
CHAT_TEMPLATE = (
    "{{ bos_token }}"
    "{% for m in messages %}[{{ m.role }}]\n{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]\n{% endif %}"
)
VOCABULARY = 320


def tiny_tokenizer(template="<s> $A", texts=tuple(SENTENCES)):
    """Byte-level BPE that adds BOS."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<s>", "</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    core.train_from_iterator(texts, trainer)
    core.post_processor = processors.TemplateProcessing(
        template, special_tokens=[("<s>", 0), ("</s>", 1)]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=CHAT_TEMPLATE
    )


def tiny_model(kind="llama", seed=0, **settings):
    """Its weights are large, so that a wrong mask or position changes the scores plainly."""
    torch.manual_seed(seed)
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    if kind == "llama":
        sizes |= {"intermediate_size": 64, "num_key_value_heads": 2, "max_position_embeddings": 96}
    tokens = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None}
    config = transformers.AutoConfig.for_model(kind, **(sizes | tokens | settings))
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.dim() > 1 and "A_log" not in name:
                weight.normal_(0, 0.25)
    return model


def save_model(folder, seed=0, tokenizer=True, **options):
    model = tiny_model(seed=seed)
    model.save_pretrained(folder, **options)
    if tokenizer:
        tiny_tokenizer().save_pretrained(folder)
    return model


def by_hand(models):
    """A model with the mean of these ones' weights, in float32."""
    states, average = [each.state_dict() for each in models], copy.deepcopy(models[-1]).float()
    average.load_state_dict({n: sum(s[n].float() for s in states) / len(states) for n in states[0]})
    return average


def reference_loss(model, tokenizer=None, texts=tuple(SENTENCES)):
    """The mean loss per token by transformers' own `labels`, after one start token."""
    tokenizer = tokenizer or tiny_tokenizer()
    total = count = 0
    for text in texts:
        ids = torch.tensor(
            [[tokenizer.bos_token_id, *tokenizer.encode(text, add_special_tokens=False)]]
        )
        with torch.no_grad():
            total += model.eval()(input_ids=ids, labels=ids).loss.item() * (ids.shape[1] - 1)
        count += ids.shape[1] - 1
    return total / count


def train(folder, steps, callbacks=(), model=None, **arguments):
    tokenizer = tiny_tokenizer()
    rows = [tokenizer.encode(text)[:10] for text in SENTENCES]
    transformers.Trainer(
        model=model or tiny_model(),
        args=transformers.TrainingArguments(
            output_dir=str(folder),
            max_steps=steps,
            per_device_train_batch_size=3,
            disable_tqdm=True,
            report_to="none",
            use_cpu=True,
            **({"learning_rate": 1e-2} | arguments),
        ),
        train_dataset=[{"input_ids": ids, "labels": ids} for ids in rows],
        data_collator=transformers.default_data_collator,
        processing_class=tokenizer,
        callbacks=list(callbacks),
    ).train()


def text_task(project, **settings):
    project.write_rows("text.jsonl", [{"text": text} for text in SENTENCES])
    return {"type": "perplexity", "data": "text.jsonl", **settings}


@functools.cache
def hub_model(name):
    """The local folder of a public model. Tests are otherwise offline."""
    script = (
        "import sys; from ckpteval.checkpoints import hub\n"
        "print(hub.local_folder(sys.argv[1], 'model', weights=True))"
    )
    environment = {key: value for key, value in os.environ.items() if key != "HF_HUB_OFFLINE"}
    done = subprocess.run(
        [sys.executable, "-c", script, name],
        env=environment,
        capture_output=True,
        text=True,
    )
    if done.returncode and not os.environ.get("CI"):
        pytest.skip(f"{name} cannot be downloaded: {done.stderr.strip().splitlines()[-1]}")
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()
