"""openai/grok's transformer, which is OPT with the norms after the blocks and no biases."""

import re
from collections import defaultdict
from functools import partial
from typing import Any, ClassVar

import torch
import torch.nn.functional as F

from ckpteval.tasks.equations import END, VOCABULARY
from ckpteval.worker.engine.tokenization import word_tokenizer
from ckpteval.worker.models.huggingface import HuggingFaceLoader
from ckpteval.worker.weights.lazy import LazyTensor, derived
from ckpteval.worker.weights.names import renamed
from ckpteval.worker.weights.reading import Tensors

_NAMES = {
    r"^transformer\.": "",
    r"^self_attn_mask$": None,
    r"^embedding\.": "model.decoder.embed_tokens.",
    r"^position_encoding$": "model.decoder.embed_positions.weight",
    r"^linear\.": "lm_head.",
    r"^decoder\.blocks\.": "model.decoder.layers.",
    r"\.Wo\.": ".out_proj.",
    r"\.ffn\.ffn\.0\.": ".fc1.",
    r"\.ffn\.ffn\.2\.": ".fc2.",
    r"\.self_attn_norm\.": ".self_attn_layer_norm.",
    r"\.ffn_norm\.": ".final_layer_norm.",
}
_HEAD = re.compile(r"(.*)\.attn_heads\.(\d+)\.W([qkv])\.weight")
_POSITIONS = "model.decoder.embed_positions.weight"


class GrokLoader(HuggingFaceLoader):
    READS: ClassVar = frozenset({"run_args"})

    def config(self) -> Any:
        layers, heads, width, window = self.arguments(
            "n_layers", "n_heads", "d_model", "max_context_len"
        )
        return self.runtime.transformers.OPTConfig(
            vocab_size=len(VOCABULARY),
            hidden_size=width,
            ffn_dim=4 * width,
            num_hidden_layers=layers,
            num_attention_heads=heads,
            max_position_embeddings=window,
            activation_function=self.run_args().get("non_linearity", "relu"),
            do_layer_norm_before=False,
            enable_bias=False,
            tie_word_embeddings=False,
            pad_token_id=None,
            bos_token_id=0,
            eos_token_id=0,
        )

    def mapped(self, tensors: Tensors) -> Tensors:
        tensors, heads = renamed(tensors, _NAMES), defaultdict[str, dict[int, LazyTensor]](dict)
        for name in list(tensors):
            if found := _HEAD.fullmatch(name):
                heads[f"{found[1]}.{found[3]}_proj.weight"][int(found[2])] = tensors.pop(name)
        tensors |= {
            name: derived(lambda *parts: torch.cat(parts), *(each[i] for i in sorted(each)))
            for name, each in heads.items()
        }
        if _POSITIONS in tensors:  # OPT's first position is its third row
            tensors[_POSITIONS] = derived(partial(F.pad, pad=(0, 0, 2, 0)), tensors[_POSITIONS])
        return tensors

    def has_tokenizer(self) -> bool:
        return True

    def load_tokenizer(self) -> Any:
        return word_tokenizer(VOCABULARY, END, END)
