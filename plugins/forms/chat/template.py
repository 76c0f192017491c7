"""A tokenizer's chat template, rendered by transformers."""

import inspect
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from functools import lru_cache
from typing import Any

from lightron_core.api import LightronError, first_line

Message = dict[str, Any]
Span = tuple[int, int]

_DATE = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")
_GENERATION_TAG = re.compile(r"\{%([-+]?)\s*(end)?generation\s*([-+]?)%\}")
_BORDER = "\ufdd0"  # a code point that Unicode keeps free for a program's own use


class TemplateFailure(LightronError):
    pass


@dataclass(frozen=True)
class TemplateInputs:
    """What a template is given beside the messages."""

    tools: Any = None
    arguments: Mapping[str, Any] = field(default_factory=dict)


class Template:
    def __init__(self, tokenizer: Any, source: str | None, stops: Collection[int] = ()) -> None:
        """`source` replaces the tokenizer's own template. Generation ends at the ids `stops`."""
        self._tokenizer, self._source = tokenizer, source
        added = {n: token.content for n, token in tokenizer.added_tokens_decoder.items()}
        self.bos = tokenizer.bos_token or ""
        self.eos = tokenizer.eos_token or ""
        self.stops = {added[n] for n in stops if n in added} | ({self.eos} - {""})
        self.special = any_of(word for word in added.values() if word.strip())
        # Text is compared in these pieces, so that a border never falls inside a token or a tag.
        self._piece = re.compile(rf"{self.special.pattern}|<[^<>\s]{{1,40}}>|.", re.DOTALL)
        parameters = inspect.signature(tokenizer.apply_chat_template).parameters
        self._reserved = {*parameters, "messages", "conversations"} - {"documents"}

    def source(self, tools: Any = None) -> str:
        try:
            return _with_fixed_date(self._tokenizer.get_chat_template(self._source, tools))
        except ValueError as error:
            raise TemplateFailure(f"the chat template fails: {first_line(error)}") from None

    def render(
        self, messages: list[Message], setting: TemplateInputs, prompts: bool = False
    ) -> str:
        """With `prompts`, the text ends in the generation prompt."""
        return self._render(self.source(setting.tools), messages, setting, prompts)

    def generation_spans(
        self, messages: list[Message], setting: TemplateInputs
    ) -> list[Span] | None:
        """The stretches within `{% generation %}` tags, or None if the template has none."""
        bordered = _with_borders(self.source(setting.tools))
        if bordered is None:
            return None
        text = self._render(bordered, messages, setting, prompts=False)
        borders = [match.start() - n for n, match in enumerate(re.finditer(_BORDER, text))]
        if len(borders) % 2 or text.replace(_BORDER, "") != self.render(messages, setting):
            return None
        return list(zip(borders[::2], borders[1::2], strict=True))

    def matching_length(self, expected: str, text: str, start: int) -> int:
        """How much of `expected` stands in `text` at `start`, in whole tokens and tags."""
        if text.startswith(expected, start):
            return len(expected)
        pieces = self._piece.finditer(expected)
        return next(p.start() for p in pieces if not text.startswith(p[0], start + p.start()))

    def check_arguments(self, arguments: Mapping[str, Any]) -> None:
        if clash := sorted(self._reserved & set(arguments)):
            raise LightronError(f"`{clash[0]}` is no template argument: Lightron sets it itself")

    def _render(
        self, source: str, messages: list[Message], setting: TemplateInputs, prompts: bool
    ) -> str:
        try:
            text = self._tokenizer.apply_chat_template(
                messages,
                tools=setting.tools,
                chat_template=source,
                add_generation_prompt=prompts,
                tokenize=False,
                **setting.arguments,
            )
        except MemoryError:
            raise
        except Exception as error:  # a template can raise whatever it likes
            raise TemplateFailure(f"the chat template fails: {first_line(error)}") from None
        return str(text)


def any_of(words: Any) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(words, key=len, reverse=True))) or "(?!)")


@lru_cache(maxsize=8)
def _with_fixed_date(source: str) -> str:
    """A fixed day stands in for today, since a resumed run needs the same tokens."""
    return _DATE.sub(lambda call: repr(datetime(2026, 1, 1).strftime(call[2])), source)


@lru_cache(maxsize=8)
def _with_borders(source: str) -> str | None:
    """Each generation tag becomes a block that prints a border and treats white space alike."""
    bordered = _GENERATION_TAG.sub(rf"{{%\1 if true %}}{_BORDER}{{% endif \3%}}", source)
    uncommented = re.sub(r"\{#.*?#\}", "", bordered, flags=re.DOTALL)
    return bordered if _BORDER in uncommented else None
