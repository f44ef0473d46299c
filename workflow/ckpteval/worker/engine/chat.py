"""Applies a tokenizer's chat template, with a fixed date so that the text is reproducible."""

import json
import logging
from collections.abc import Callable, Sequence
from datetime import datetime
from functools import cache, cached_property, lru_cache, partial
from typing import Any

from ckpteval.core.bounded import Allowance
from ckpteval.core.errors import UserError
from ckpteval.tasks.requests import Chat, Message, Turn, text_of
from ckpteval.worker.engine.turns import MARK, forced_opening, replies_in, with_text

_warn_once = cache(logging.getLogger(__name__).warning)

DATE = datetime(2024, 7, 26)
"""The date that templates see. It is also the default in Llama 3's templates."""

_DATE_CODES = [f"%{flag}{code}" for flag in ("-", "") for code in "aAbBcCdDeFhHIjmMpSTuUwWxXyYzZ"]
# transformers does not let us replace its `strftime_now`, so this macro shadows it.
_FIXED_DATE = (
    "{% macro strftime_now(format) %}{{ format"
    + "".join(f" | replace('{code}', '{DATE.strftime(code)}')" for code in _DATE_CODES)
    + " }}{% endmacro %}{{ '' }}"
)


class ChatTemplate:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        # One entry is enough: the calls for one row's turns or choices are consecutive.
        self._written = lru_cache(maxsize=1)(self._write)
        self.prompt = lru_cache(maxsize=1)(self._prompt)

    def _prompt(self, prompt: tuple[Message, ...] | Chat) -> str:
        chat = prompt if isinstance(prompt, Chat) else Chat(prompt)
        if chat.as_harness:
            return self._as_harness(chat)
        return self._accepted(chat.messages, chat.options, open_reply=True)[1]

    def _as_harness(self, chat: Chat) -> str:
        """Render as the harness does: it drops the system message if the template refuses it."""
        arguments = json.loads(chat.options) | {"continue_final_message": chat.continues}
        turns = [{"role": each.role, "content": each.content} for each in chat.messages]
        try:
            return self._apply(arguments, turns, not chat.continues)
        except UserError:
            others = [turn for turn in turns if turn["role"] != "system"]
            text = self._apply(arguments, others, not chat.continues)
        _warn_once("the chat template refuses the system message, so it is left out")
        return text

    def reply(self, messages: tuple[Message, ...], turn: int, options: str) -> tuple[str, str]:
        """Render the conversation. Return its text up to the start of `turn`, and up to its end."""
        text, spans = self._written(messages, options)
        start, end = spans[turn]
        if start >= end:
            raise UserError(
                f"the chat template leaves out the reply {messages[turn].content!r:.80}",
                "give that message `weight: 0`, or set model.tokenizer to one that writes it",
            )
        return text[:start], text[:end]

    def _write(
        self, messages: tuple[Message, ...], options: str
    ) -> tuple[str, dict[int, tuple[int, int]]]:
        turns, text, arguments = self._accepted(messages, options, open_reply=False)
        return text, replies_in(text, turns, partial(self._render, arguments))

    def _accepted(
        self, messages: tuple[Message, ...], options: str, *, open_reply: bool
    ) -> tuple[list[Turn], str, Turn]:
        """Return the messages in the template's format, their text, and the arguments it took."""
        arguments = json.loads(options)
        try:
            return *self._fitting(messages, arguments, open_reply=open_reply), arguments
        except UserError:
            if (wrapped := _with_wrapped_tools(arguments)) == arguments:
                raise
            return *self._fitting(messages, wrapped, open_reply=open_reply), wrapped

    def _fitting(
        self, messages: Sequence[Message], arguments: Turn, *, open_reply: bool
    ) -> tuple[list[Turn], str]:
        """Find a message format that the template accepts. Return those messages and their text.

        Some templates need `content` as a string, and others as a list of parts. Given the wrong
        one, they raise, print its Python repr, or drop it. We render a marker in place of each
        content, and choose the format in which the most markers come through.
        """
        given = [
            json.loads(m.original) if m.original else {"role": m.role, "content": m.content}
            for m in messages
        ]
        render = partial(self._render, arguments)
        written: list[tuple[int, list[Turn], str]] = []
        refusals = []
        for form in _FORMS:
            turns = list(map(form, given))
            if any(turns == earlier for _, earlier, _ in written):
                continue
            try:
                marked = render(
                    [with_text(t, MARK) if text_of(t) else t for t in turns], open_reply
                )
                text = render(turns, open_reply)
            except UserError as error:
                refusals.append(error)
                continue
            is_printed = any(f"{q}text{q}: {q}{MARK}" in marked for q in "'\"")
            written.append((-1 if is_printed else marked.count(MARK), turns, text))
            if written[-1][0] >= sum(bool(message.content) for message in messages):
                break
        if not written or (refusals and max(each[0] for each in written) <= 0):
            raise refusals[:2][-1]  # the error for string contents is the clearest
        return max(written, key=lambda each: each[0])[1:]

    def _render(self, arguments: Turn, turns: Sequence[Turn], open_reply: bool) -> str:
        text = self._apply(arguments, turns, open_reply)
        return text if open_reply else text.removesuffix(self._forced_opening)

    @cached_property
    def _forced_opening(self) -> str:
        return forced_opening(partial(self._apply, {}))

    def _apply(self, arguments: Turn, turns: Sequence[Turn], open_reply: bool) -> str:
        if not self._tokenizer.chat_template:
            raise UserError(
                "this task needs a chat template, and the tokenizer has none",
                "set model.tokenizer to one that has, or use a plain prompt",
            )
        try:
            template = self._tokenizer.get_chat_template(tools=arguments.get("tools"))
            apply = partial(
                self._tokenizer.apply_chat_template,
                list(turns),
                chat_template=_FIXED_DATE * ("strftime_now" in template) + template,
                tokenize=False,
                add_generation_prompt=open_reply,
                **arguments,
            )
            text = Allowance().run(apply)
        except Exception as error:  # a template can raise whatever its expressions do
            raise UserError(f"the chat template refuses the messages: {error}") from None
        return str(text)


def _with_wrapped_tools(arguments: Turn) -> Turn:
    """Wrap ShareGPT's bare functions in OpenAI's tool format, which some templates require."""
    tools = [
        tool if "function" in tool else {"type": "function", "function": tool}
        for tool in arguments.get("tools", ())
    ]
    return arguments | ({"tools": tools} if tools else {})


def _with_string(turn: Turn) -> Turn:
    return turn | {"content": text_of(turn)}


def _with_parts(turn: Turn) -> Turn:
    return turn | {"content": [{"type": "text", "text": text_of(turn)}]}


def _with_other_arguments(turn: Turn) -> Turn:
    """Switch tool calls' arguments between a JSON string and a mapping. Templates differ."""

    def turned(call: Turn) -> Turn:
        if isinstance(call.get("function"), dict):
            return call | {"function": turned(call["function"])}
        if not isinstance(given := call.get("arguments", {}), str):
            return call | {"arguments": json.dumps(given, ensure_ascii=False)}
        try:
            return call | {"arguments": json.loads(given)}
        except ValueError:
            return call

    calls = {"tool_calls": list(map(turned, turn["tool_calls"]))} if turn.get("tool_calls") else {}
    return _with_string(turn) | calls


_FORMS: list[Callable[[Turn], Turn]] = [dict, _with_string, _with_other_arguments, _with_parts]
