"""Translates the harness's requests into ours.

The harness builds its requests once, for all checkpoints, so no tokenizer is at hand. Where it
asks for a chat to be rendered, it gets the messages back as marked JSON, and the job renders them.
"""

import json
from typing import Any

from lm_eval.models.utils import normalize_gen_kwargs

from ckpteval.core.errors import UserError
from ckpteval.tasks.prompted import as_text
from ckpteval.tasks.requests import (
    AnyRequest,
    Chat,
    Continuation,
    Decoding,
    Document,
    Generate,
    Message,
    Prompt,
    Turn,
)

_MARK = "\0chat\0"
_NO_EFFECT = {"num_beams": 1, "repetition_penalty": 1, "num_return_sequences": 1, "min_p": 0}


def unrendered(messages: list[Turn], add_generation_prompt: bool = True) -> str:
    """Stand in for the model's `apply_chat_template`."""
    turns = [[each["role"], each["content"]] for each in messages]
    return _MARK + json.dumps([turns, not add_generation_prompt]) + _MARK


def prompt_of(context: str, chat_options: dict[str, Any]) -> Prompt:
    if _MARK not in context:
        return context
    if not (context.startswith(_MARK) and context.endswith(_MARK)):
        raise UserError("a task edits its prompt after the chat template", "run it without `chat`")
    turns, continues = json.loads(context.removeprefix(_MARK).removesuffix(_MARK))
    messages = tuple(Message(*turn) for turn in turns)
    return Chat(messages, json.dumps(chat_options), as_harness=True, continues=continues)


def shown(context: object) -> str:
    return as_text(prompt_of(str(context), {}))


def request_of(instance: Any, chat_options: dict[str, Any]) -> AnyRequest:
    if instance.request_type == "loglikelihood_rolling":
        return Document(instance.args[0], as_harness=True)
    prompt = prompt_of(instance.args[0], chat_options)
    if instance.request_type == "generate_until":
        return Generate(prompt, _decoding(instance.args[1]))
    return Continuation(prompt, instance.args[1], as_harness=True)


def _decoding(given: dict[str, Any]) -> Decoding:
    options = dict(normalize_gen_kwargs(given))
    sampled, temperature = options.pop("do_sample"), float(options.pop("temperature", 1.0))
    top_p, top_k = options.pop("top_p", 1.0), options.pop("top_k", 50)  # transformers' default
    stop = tuple(filter(None, options.pop("until")))
    decoding = Decoding(options.pop("max_gen_toks"), stop, as_harness=True)
    for name, value in options.items():
        if value is not None and _NO_EFFECT.get(name) != value:
            raise UserError(f"the task asks for {name}={value!r}, which ckpteval's decoding lacks")
    if sampled:
        decoding = decoding._replace(temperature=temperature, top_p=top_p, top_k=top_k or None)
    return _checked(decoding)


def _checked(decoding: Decoding) -> Decoding:
    top_p, top_k = decoding.top_p, decoding.top_k or 1
    rules = {
        "max_gen_toks must be 1 or more": decoding.max_new_tokens > 0,
        "until must be a list of texts": all(isinstance(each, str) for each in decoding.stop),
        "temperature must be 0 or more": decoding.temperature >= 0,
        "top_p must be above 0 and at most 1": isinstance(top_p, int | float) and 0 < top_p <= 1,
        "top_k must be a whole number, 0 or more": isinstance(top_k, int) and top_k > 0,
    }
    if broken := [rule for rule, holds in rules.items() if not holds]:
        raise UserError(f"in `gen_kwargs` or the task's own generation_kwargs, {broken[0]}")
    return decoding
