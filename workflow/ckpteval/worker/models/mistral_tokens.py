"""mistral-finetune's tokenization: each message is encoded separately, between control tokens."""

import base64
import json
import re
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

from ckpteval.core.errors import UserError
from ckpteval.tasks.requests import Chat, Document, Message, Prompt, Reply, Request
from ckpteval.worker.engine.tokenization import Encoder, Pair

# Unicode noncharacters stand for the control tokens, so that "[INST]" in a text stays text.
_START, _END, _ASK, _ANSWER = _MARKS = "\ufdd0\ufdd1\ufdd2\ufdd3"
_IDS = {mark: number for number, mark in enumerate(_MARKS, 1)}


class MistralTokenizer:
    """Implements the part of a transformers tokenizer that the engine uses."""

    bos_token_id, eos_token_id, eos_token = _IDS[_START], _IDS[_END], _END
    model_max_length = None

    def __init__(self, path: Path) -> None:
        try:
            self._core = _Tekken(path) if path.suffix == ".json" else _sentencepiece(path)
        except Exception as error:  # both libraries raise the bare base class
            raise UserError(f"the tokenizer {path} cannot be loaded: {error!r:.200}") from None

    def __call__(self, texts: str | list[str], add_special_tokens: bool = True, **_: Any) -> Any:
        if isinstance(texts, str):
            return {"input_ids": self.encode(texts, add_special_tokens)}
        return {"input_ids": [self.encode(text, add_special_tokens) for text in texts]}

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        ids = [self.bos_token_id] if add_special_tokens and not text.startswith(_START) else []
        for piece in filter(None, re.split(f"([{_MARKS}])", text)):
            ids += [_IDS[piece]] if piece in _IDS else self._core.encode(piece)
        return ids

    def decode(self, ids: int | Sequence[int], skip_special_tokens: bool = True) -> str:
        return str(self._core.decode([ids] if isinstance(ids, int) else list(ids)))


def _sentencepiece(path: Path) -> Any:
    import sentencepiece

    return sentencepiece.SentencePieceProcessor(model_file=str(path))


class _Tekken:
    """Mistral's tiktoken-based tokenizer. A token's id is its rank plus the control tokens."""

    def __init__(self, path: Path) -> None:
        import tiktoken

        saved = json.loads(path.read_bytes())
        config = saved["config"]
        self._first = config["default_num_special_tokens"]
        used = saved["vocab"][: config["default_vocab_size"] - self._first]
        ranks = {base64.b64decode(entry["token_bytes"]): entry["rank"] for entry in used}
        self._core = tiktoken.Encoding(
            "tekken", pat_str=config["pattern"], mergeable_ranks=ranks, special_tokens={}
        )

    def encode(self, text: str) -> list[int]:
        return [rank + self._first for rank in self._core.encode_ordinary(text)]

    def decode(self, ids: list[int]) -> str:
        return self._core.decode([each - self._first for each in ids if each >= self._first])


class MistralEncoder(Encoder):
    def pair(self, request: Request) -> Pair:
        if isinstance(request, Document):
            return Pair("", request.text + _END, special=False)
        if isinstance(request, Reply):
            originals = (json.loads(each.original or "{}") for each in request.messages)
            has_calls = any(each.get("tool_calls") for each in originals)
            if has_calls or "tools" in json.loads(request.options):
                raise UserError(
                    "tools and tool calls cannot be encoded with mistral-finetune's tokenizer",
                    "set model.tokenizer to a Hugging Face tokenizer with a chat template",
                )
            context = _conversation(request.messages, request.turn)
            whole = context + request.messages[request.turn].content + _END
            return Pair(context, whole, special=False)
        return super().pair(request)

    def text(self, prompt: Prompt) -> str:
        if isinstance(prompt, str):
            return prompt
        chat = prompt if isinstance(prompt, Chat) else Chat(prompt)
        if chat.options != "{}":
            raise UserError(
                "mistral-finetune's tokenizer has no chat template to take tools or `chat_options`",
                "set model.tokenizer to a Hugging Face tokenizer with a chat template",
            )
        text = _conversation(chat.messages, len(chat.messages))
        return text.removesuffix(_END) if chat.continues else text


def _conversation(messages: Sequence[Message], end: int) -> str:
    """Render the messages before `end`. System prompts go into the chat's last user turn."""
    system = "".join(f"{m.content}\n\n" for m in messages if m.role == "system" and m.content)
    spoken = ((i, m) for i, m in enumerate(messages) if m.role != "system")
    turns = [(role, list(run)) for role, run in groupby(spoken, lambda pair: pair[1].role)]
    last_question = max((run[0][0] for role, run in turns if role == "user"), default=None)
    text = _START
    for role, run in turns:
        if not (content := "\n\n".join(m.content for i, m in run if i < end)):
            continue
        if role == "user":
            text += _ASK + (system if run[0][0] == last_question else "") + content + _ANSWER
        elif role == "assistant":
            text += content + _END
        else:
            raise UserError(f'messages with the role "{role}" cannot be encoded for this model')
    return text
