"""Random models with the shapes of published ones, so that a benchmark needs no download."""

import json

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

PREFIX = "random:"

# The family, layers, width, feed-forward width, heads, key-value heads and vocabulary.
SHAPES = {
    "pythia-160m": ("gpt_neox", 12, 768, 3072, 12, 12, 50304),
    "qwen2.5-0.5b": ("qwen2", 24, 896, 4864, 14, 2, 151936),
    "llama3.2-1b": ("llama", 16, 2048, 8192, 32, 8, 128256),
    "gemma2-2b": ("gemma2", 26, 2304, 9216, 8, 4, 256000),
    "llama3.2-3b": ("llama", 28, 3072, 8192, 24, 8, 128256),
    "llama3.1-8b": ("llama", 32, 4096, 14336, 32, 8, 128256),
}
UNTIED = {"pythia-160m", "llama3.1-8b"}
END = "<|endoftext|>"


def random_model(shape, dtype, device):
    family, layers, width, feed_forward, heads, key_heads, vocabulary = SHAPES[shape]
    config = transformers.AutoConfig.for_model(
        family,
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=feed_forward,
        num_attention_heads=heads,
        num_key_value_heads=key_heads,
        vocab_size=vocabulary,
        tie_word_embeddings=shape not in UNTIED,
        bos_token_id=0,
        eos_token_id=0,
        pad_token_id=None,
    )
    torch.manual_seed(0)
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)


def trained_tokenizer(data, size):
    """Byte-level BPE learnt from the evaluation sets, filled up to the model's vocabulary."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=32_000,
        special_tokens=[END],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    names = ("arc_easy/test.jsonl", "lambada/test.jsonl", "wikitext2/wiki.test.raw")
    core.train([str(data / name) for name in names], trainer)
    saved = json.loads(core.to_str())
    vocabulary = saved["model"]["vocab"]
    vocabulary |= {f"<{number}>": number for number in range(len(vocabulary), size)}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(json.dumps(saved)), bos_token=END, eos_token=END
    )
