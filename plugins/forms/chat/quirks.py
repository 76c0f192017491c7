"""How a template wants its messages, and how it ends a turn, found by rendering small samples."""

import json
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from lightron_plugins.forms.chat.template import Message, Template, TemplateFailure, TemplateInputs
from lightron_plugins.forms.messages import PICTURE, as_parts

_QUESTION, _ANSWER, _NAME, _KEY, _VALUE, _RESULT = (f"qzx{letter}" for letter in "qankvr")
_USER = {"role": "user", "content": _QUESTION}
_ASSISTANT = {"role": "assistant", "content": _ANSWER}
_CALL_ID = "abcdef123"  # Mistral's templates want nine letters and digits
_SCHEMA = {"type": "object", "properties": {_KEY: {"type": "string", "description": "A word."}}}
_TOOLS = [
    {"type": "function", "function": {"name": "qzxt", "description": "A.", "parameters": _SCHEMA}}
]


@dataclass(frozen=True)
class TemplateQuirks:
    text_as_parts: bool = False
    """It prints content only if that is a list of parts."""
    arguments_as_text: bool = False
    """It prints a call's arguments properly only if they are JSON text."""
    omits_empty_content: bool = False
    """It prints a call only if the message has no `content` at all."""
    takes_objects: bool = False
    """It formats a tool's result itself if that is an object."""
    shows_calls: bool = True
    shows_call_names: bool = True
    shows_tools: bool = True
    closes_turns: bool = True
    """False if a turn ends only where the next begins."""
    stop: str = ""
    """The special token that ends an answer in the middle of a conversation."""
    call_stop: str = ""
    """Where turns are not closed: the special token that follows a call."""

    def adapt(self, message: Message) -> Message:
        """`message` in the form that the template wants."""
        message, content = dict(message), message["content"]
        if not isinstance(content, str) and not self.takes_objects:
            content = message["content"] = json.dumps(content, ensure_ascii=False)
        if isinstance(content, str) and PICTURE in content:
            message["content"] = as_parts(content)
        elif self.text_as_parts and isinstance(content, str):
            message["content"] = [{"type": "text", "text": content}]
        if message.get("tool_calls") and self.arguments_as_text:
            message["tool_calls"] = list(map(_with_arguments_as_text, message["tool_calls"]))
        if message.get("tool_calls") and self.omits_empty_content and not content:
            message["content"] = None
        return message


def _with_arguments_as_text(call: dict[str, Any]) -> dict[str, Any]:
    arguments = call["function"]["arguments"]
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": text}}


def find_quirks(template: Template) -> TemplateQuirks:
    def sample(
        quirks: TemplateQuirks, *messages: Message, tools: Any = None, prompts: bool = False
    ) -> str:
        try:
            return template.render(
                list(map(quirks.adapt, messages)), TemplateInputs(tools), prompts
            )
        except TemplateFailure:
            return ""

    quirks, listing = TemplateQuirks(), TemplateQuirks(text_as_parts=True)
    if _ANSWER not in sample(quirks, _USER, _ASSISTANT) and _ANSWER in sample(
        listing, _USER, _ASSISTANT
    ):
        quirks = listing

    function = {"name": _NAME, "arguments": {_KEY: _VALUE}}
    calls = [{"id": _CALL_ID, "type": "function", "function": function}]
    call = {"role": "assistant", "content": "", "tool_calls": calls}
    for omits, as_text in product((False, True), repeat=2):
        trial = replace(quirks, omits_empty_content=omits, arguments_as_text=as_text)
        if _is_printed_well(sample(trial, _USER, call)):
            quirks = trial
            break
    if with_call := sample(quirks, _USER, call):
        without = sample(quirks, _USER, _ASSISTANT | {"content": ""})
        shown = with_call != without
        quirks = replace(quirks, shows_calls=shown, shows_call_names=_NAME in with_call)

    result = {"role": "tool", "tool_call_id": _CALL_ID, "name": _NAME, "content": _RESULT}
    trial = replace(quirks, takes_objects=True)
    answered = sample(trial, _USER, call, result | {"content": {_RESULT: _VALUE}})
    if _RESULT in answered and repr(_RESULT) not in answered:
        quirks = trial

    at_the_end = sample(quirks, _USER, _ASSISTANT).partition(_ANSWER)[2]
    before_a_user = sample(quirks, _USER, _ASSISTANT, _USER).partition(_ANSWER)[2]
    before_a_result = sample(quirks, _USER, call, result).removeprefix(with_call)
    always_prompts = sample(quirks, _USER) == sample(quirks, _USER, prompts=True)
    return replace(
        quirks,
        shows_tools=sample(quirks, _USER, tools=_TOOLS) != sample(quirks, _USER),
        closes_turns=bool(at_the_end.strip()),
        stop=_stop(template, at_the_end, before_a_user.partition(_QUESTION)[0], always_prompts),
        call_stop=next(iter(template.special.findall(before_a_result)), ""),
    )


def _is_printed_well(text: str) -> bool:
    """Whether a call's arguments are there, and not in Python's own notation for a dict."""
    return _VALUE in text and repr({_KEY: _VALUE}) not in text


def _stop(template: Template, at_the_end: str, before_a_user: str, always_prompts: bool) -> str:
    """Of the texts after an answer, what both have closes the turn, and the rest opens the next."""
    closing = at_the_end[: template.matching_length(at_the_end, before_a_user, 0)]
    if tokens := template.special.findall(closing):
        if always_prompts and len(tokens) > 1 and at_the_end[len(closing) :].strip():
            tokens.pop()  # it opens both a user's turn and the generation prompt
        return next((token for token in tokens if token in template.stops), tokens[-1])
    following = template.special.match(before_a_user[len(closing) :].lstrip())
    return following[0] if following else ""
