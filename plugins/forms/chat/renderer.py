"""Renders many conversations, on all cores and within limits of time and memory."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeVar

from lightron_core.api import LightronError, error_at
from lightron_plugins.forms.chat.quirks import TemplateQuirks, find_quirks
from lightron_plugins.forms.chat.template import Template, TemplateInputs
from lightron_plugins.forms.chat.turns import Rendered, render_turns
from lightron_plugins.forms.chat.workers import MEMORY_LIMIT, Overrun, map_in_processes
from lightron_plugins.forms.examples import Conversation
from lightron_plugins.forms.messages import Part, Turn

T = TypeVar("T")
SECONDS, SECONDS_A_TURN = 10.0, 0.05
_OVERRUN = (
    f"the chat template does not end within {SECONDS:g} s, plus {SECONDS_A_TURN:g} s a turn, and "
    f"{MEMORY_LIMIT >> 30} GiB of memory"
)


class ChatRenderer:
    def __init__(
        self,
        tokenizer: Any,
        source: str | None,
        arguments: Mapping[str, Any],
        stops: Collection[int] = (),
    ) -> None:
        self._template = Template(tokenizer, source, stops)
        self._arguments = arguments
        own = tokenizer.chat_template
        sources = [source] if source else own.values() if isinstance(own, dict) else [own]
        try:
            self._template.check_arguments(arguments)
            for name in arguments:
                if not any(re.search(rf"\b{re.escape(name)}\b", each) for each in sources):
                    raise LightronError(f"the chat template never reads `{name}`")
        except LightronError as error:
            raise error_at("dataset.chat_template_kwargs", error) from None

    @cached_property
    def quirks(self) -> TemplateQuirks:
        try:
            [quirks] = map_in_processes(find_quirks, [self._template], lambda _: SECONDS)
        except Overrun:
            raise error_at("dataset.chat_template", _OVERRUN) from None
        return quirks

    def render(self, conversations: Sequence[tuple[str, Conversation]]) -> list[Rendered]:
        """Each conversation comes with its place, for errors."""
        quirks = self.quirks

        def render_one(conversation: Conversation) -> Rendered:
            setting = self._inputs(conversation)
            turns = self._without_own_ends(conversation.turns)
            rendered = render_turns(self._template, quirks, turns, setting)
            is_plain = all(set(turn.message) == {"role", "content"} for turn in turns)
            rendered.revised |= not is_plain or turns != conversation.turns or quirks.text_as_parts
            return rendered

        return self._each(render_one, conversations)

    def render_prompts(self, conversations: Sequence[tuple[str, Conversation]]) -> list[str]:
        """Each ends in the generation prompt."""
        quirks = self.quirks

        def render_one(conversation: Conversation) -> str:
            turns = self._without_own_ends(conversation.turns)
            messages = [quirks.adapt(turn.message) for turn in turns]
            return self._template.render(messages, self._inputs(conversation), prompts=True)

        return self._each(render_one, conversations)

    def _inputs(self, conversation: Conversation) -> TemplateInputs:
        self._template.check_arguments(conversation.arguments)
        return TemplateInputs(conversation.tools, {**self._arguments, **conversation.arguments})

    def _each(
        self,
        render_one: Callable[[Conversation], T],
        conversations: Sequence[tuple[str, Conversation]],
    ) -> list[T]:
        done: list[T] = []

        def seconds(conversation: Conversation) -> float:
            return SECONDS + SECONDS_A_TURN * len(conversation.turns)

        try:
            for rendered in map_in_processes(render_one, [c for _, c in conversations], seconds):
                done.append(rendered)
        except (LightronError, Overrun) as error:
            cause = _OVERRUN if isinstance(error, Overrun) else error
            raise error_at(conversations[len(done)][0], cause) from None
        return done

    def _without_own_ends(self, turns: list[Turn]) -> list[Turn]:
        """The template writes the first and last special tokens, so the data's own must go."""
        bos, eos = self._template.bos, self._template.eos
        cleaned = []
        for number, turn in enumerate(turns):
            parts = list(turn.parts)
            if parts and number == 0 and bos:
                parts[0] = Part(parts[0].text.removeprefix(bos), parts[0].learned)
            if parts and turn.role == "assistant" and eos and parts[-1].text.rstrip().endswith(eos):
                parts[-1] = Part(parts[-1].text.rstrip().removesuffix(eos), parts[-1].learned)
            if parts != turn.parts:
                content = "".join(part.text for part in parts)
                turn = replace(turn, message=turn.message | {"content": content}, parts=parts)
            cleaned.append(turn)
        return cleaned
