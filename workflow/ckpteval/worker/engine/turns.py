"""Finds the assistant's turns in the text that a chat template renders from a conversation.

Rendering the first turns does not always give a prefix of the whole text. A template may drop the
reasoning of earlier turns, move the system prompt, or close the last turn differently.
"""

import os
import re
from bisect import bisect_left
from collections.abc import Callable, Sequence

from ckpteval.core.errors import UserError
from ckpteval.tasks.requests import Turn, has_parts, text_of

Render = Callable[[Sequence[Turn], bool], str]
"""Renders messages. The flag says whether to add the generation prompt."""

MARK = "ckptevalmark"
"""A marker that we put into a message to find it in the rendered text."""

_TAG = re.compile(r"<[^<>\s]{1,40}>")
"""How templates spell their control tokens, such as <|im_end|>."""
_LAST_TAG = re.compile(rf"{_TAG.pattern}\s*\Z")
_CLOSING = re.compile(rf"{_TAG.pattern}\n?")


def with_text(turn: Turn, text: str) -> Turn:
    """Replace a turn's text, keeping the content's type, on which the rendering may depend."""
    if has_parts(turn):
        return turn | {"content": [{"type": "text", "text": text}]}
    return turn | {"content": text if isinstance(turn.get("content", ""), str) else {"value": text}}


def forced_opening(render: Render) -> str:
    """Find a generation prompt that the template always appends, as Llama 3's first one did."""
    question, reply = ({"role": role, "content": MARK} for role in ("user", "assistant"))
    try:
        asked, unasked = render([question], True), render([question], False)
        texts = asked, unasked, render([question, reply], False)
    except UserError:
        return ""
    end, *others = (text.rpartition(MARK)[2] for text in texts)
    closing = _CLOSING.match(end)
    return end[closing.end() :] if closing and others == [end, end] else ""


def replies_in(text: str, turns: list[Turn], render: Render) -> dict[int, tuple[int, int]]:
    """Map each assistant turn's index to its (start, end) in the rendered text."""
    spans, end = {}, 0
    for index in (i for i, turn in enumerate(turns) if i and turn["role"] == "assistant"):
        start = max(end, _start_of(index, text, turns, render))
        closed = text if index == len(turns) - 1 else render(turns[: index + 1], False)
        if text.startswith(closed):
            end = len(closed)
        else:
            reply = {"role": "assistant", "content": with_text(turns[index], MARK)["content"]}
            plain = render([*turns[:index], reply], False)
            limit = _next_message(index, text, turns, render, start)
            end = _end_of(closed, plain.rpartition(MARK)[2], text[:limit], start)
        spans[index] = start, end
    return spans


def _start_of(index: int, text: str, turns: list[Turn], render: Render) -> int:
    """Find a turn's start: after as much of the generation prompt as the text contains."""
    opened = render(turns[:index], True)
    if text.startswith(opened):
        return len(opened)
    # The texts differ earlier on, so align them at a marker after a previous message.
    for before in reversed(range(index)):
        marked = turns.copy()
        marked[before] = with_text(turns[before], text_of(turns[before]) + MARK)
        _, found, rest = render(marked, False).rpartition(MARK)
        _, opens, opening = render(marked[:index], True).rpartition(MARK)
        if found and opens and text.endswith(rest):
            return len(text) - len(rest) + _shared(rest, opening)
    return _shared(text, opened)


def _next_message(index: int, text: str, turns: list[Turn], render: Render, start: int) -> int:
    """Where the text of the first message after this turn begins."""
    for after in range(index + 1, len(turns)):
        marked = turns.copy()
        marked[after] = with_text(turns[after], MARK + text_of(turns[after]))
        if start <= (place := _shared(text, render(marked, False))) < len(text):
            return place
    return len(text)


def _end_of(closed: str, ending: str, text: str, start: int) -> int:
    """Where a turn ends in `text`, which goes no further than the next message's header.

    `closed` is the conversation as it is written if this turn is its last, and `ending` is what
    the template writes after the text of a last turn.
    """
    unclosed = _LAST_TAG.sub("", closed)
    size, end = _longest_tail(closed, text, start)
    if size >= len(closed) - len(unclosed) or unclosed == closed:
        return end
    # The last turn's final token is not there: it was added, or stands in for another.
    end = _longest_tail(unclosed, text, start)[1]
    closing = None if _LAST_TAG.sub("", ending).strip() else _CLOSING.match(text, end)
    return closing.end() if closing else end


def _longest_tail(part: str, text: str, start: int) -> tuple[int, int]:
    """Find the longest suffix of `part` that ends in `text[start:]`. Return (length, end)."""

    def place(size: int) -> int:
        return text.find(part[len(part) - size :], max(0, start - size))

    size = bisect_left(range(1, len(part) + 1), True, key=lambda each: place(each) < 0)
    return size, place(size) + size


def _shared(text: str, other: str) -> int:
    """The length of the common prefix, shortened so as not to end inside a control token."""
    size = len(os.path.commonprefix([text, other]))  # noqa: RUF071 (these are not paths)
    tag = _TAG.match(text, max(0, text.rfind("<", 0, size)))
    return tag.start() if tag and tag.end() > size else size
