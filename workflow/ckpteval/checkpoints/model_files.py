"""The names of the small files that make up a model."""

import re

from ckpteval.layouts.weight_sets import ADAPTER_CONFIG

VOCABULARIES = frozenset(
    {
        "tokenizer.json",
        "tokenizer.model",
        *(f"tokenizer.model.v{version}" for version in (1, 2, 3)),
        "tokenizer_config.json",  # all that a byte-level tokenizer saves
        "sentencepiece.bpe.model",
        "spiece.model",
        "tekken.json",
        "vocab.json",
        "vocab.txt",
    }
)
TEMPLATES = frozenset({"chat_template.jinja", "chat_template.json"})
TEMPLATES_FOLDER = "additional_chat_templates"
# transformers picks one of these by the input: tool_use.jinja for a row with tools.
NAMED_TEMPLATE = re.compile(rf"{TEMPLATES_FOLDER}/[^/]+\.jinja")
TOKENIZER = VOCABULARIES | {"added_tokens.json", "merges.txt", "special_tokens_map.json"}
FILES_OF = {
    "config": frozenset({"config.json", "generation_config.json", "params.json"}),
    "adapter": frozenset({ADAPTER_CONFIG, "generation_config.json"}),
    "tokenizer": TOKENIZER | TEMPLATES,
    "image_processor": frozenset({"preprocessor_config.json", "processor_config.json"}),
}
MODEL_FILES = frozenset[str]().union(*FILES_OF.values())
