"""Finds where each message's words stand in the rendered text.

The conversation is rendered a second time with a numbered mark before and after each piece of
words. If taking the marks out again gives the first text, they did not change what the template
does, and their places are those of the words. A mark that is missing shows what was dropped.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from lightron_plugins.forms.chat.template import Message
from lightron_plugins.forms.messages import PICTURE, REASONING_KEYS, Turn

Kind = Literal["content", "reasoning", "call"]

# Letters and digits, which no escaping changes.
MARK = re.compile(r"zqx(\d+)xqz", re.IGNORECASE)
# Marks go inside white space, tags and commands such as /nothink, which templates look for.
_LEADING = re.compile(r"(?:\s|<[^<>\s]{1,40}>)*")
_TRAILING_REVERSED = re.compile(r"(?:\s|>[^<>\s]{1,40}<|\w{1,20}/)*")


@dataclass(frozen=True)
class Words:
    """A marked piece of a message. Its marks are numbered 2n and 2n + 1."""

    turn: int
    kind: Kind
    learned: bool
    leading: str
    trailing: str
    """What stands outside the marks."""


class Mark(NamedTuple):
    number: int
    position: int
    """In the text without marks."""


class Marker:
    def __init__(self, kinds: tuple[Kind, ...]) -> None:
        self._kinds = kinds
        self.words: list[Words] = []

    def marked(self, number: int, turn: Turn) -> Message:
        message = dict(turn.message)
        for key in REASONING_KEYS:
            if isinstance(message.get(key), str):
                message[key] = self._wrap(message[key], number, "reasoning")
        if isinstance(message["content"], str):
            wrapped = (self._wrap(p.text, number, "content", p.learned) for p in turn.parts)
            message["content"] = "".join(wrapped)
        else:
            message["content"] = self._wrap_within(message["content"], number)
        if calls := message.get("tool_calls"):
            names = (self._wrap(call["function"]["name"], number, "call") for call in calls)
            message["tool_calls"] = [
                call | {"function": call["function"] | {"name": name}}
                for call, name in zip(calls, names, strict=True)
            ]
        return message

    def find(self, marked_text: str) -> Iterator[Mark]:
        """The marks in order. A name that a template repeats above a result counts once."""
        removed = 0
        seen = set()
        for match in MARK.finditer(marked_text):
            number = int(match[1])
            if number not in seen or self.words[number // 2].kind != "call":
                yield Mark(number, match.start() - removed)
            seen.add(number)
            removed += len(match[0])

    def text_after(self, mark: Mark, marked_text: str) -> str | None:
        """What follows `mark` in another rendering, if it has that mark."""
        matches = [m for m in MARK.finditer(marked_text) if int(m[1]) == mark.number]
        if not matches:
            return None
        match = matches[0 if self.words[mark.number // 2].kind == "call" else -1]
        return MARK.sub("", marked_text[match.end() :])

    def _wrap(self, text: str, turn: int, kind: Kind, learned: bool = True) -> str:
        if PICTURE in text:  # a template gets the texts between pictures as parts of their own
            return PICTURE.join(
                self._wrap(each, turn, kind, learned) for each in text.split(PICTURE)
            )
        if kind not in self._kinds or not text.strip():
            return text
        start = _length_of(_LEADING, text)
        end = len(text) - _length_of(_TRAILING_REVERSED, text[::-1])
        if start >= end:  # it is all tags
            start = len(text) - len(text.lstrip())
            end = len(text.rstrip())
        number = 2 * len(self.words)
        self.words.append(Words(turn, kind, learned, text[:start], text[end:]))
        return f"{text[:start]}zqx{number}xqz{text[start:end]}zqx{number + 1}xqz{text[end:]}"

    def _wrap_within(self, value: Any, turn: int) -> Any:
        """Marks the texts in a tool's result or, in an object without any, the first key."""
        if isinstance(value, str):
            return self._wrap(value, turn, "content")
        if isinstance(value, list):
            return [self._wrap_within(item, turn) for item in value]
        if not isinstance(value, dict):
            return value
        before = len(self.words)
        items = [(key, self._wrap_within(item, turn)) for key, item in value.items()]
        if items and len(self.words) == before and "content" in self._kinds:
            # Only after the key, so that keys sort as before.
            items[0] = f"{items[0][0]}zqx{2 * before}xqzzqx{2 * before + 1}xqz", items[0][1]
            self.words.append(Words(turn, "content", True, "", ""))
        return dict(items)


def _length_of(pattern: re.Pattern[str], text: str) -> int:
    match = pattern.match(text)
    return match.end() if match else 0
