"""From examples to token ids and labels."""

from functools import cached_property
from typing import Any

import numpy as np

from lightron_core.api import LightronError, error_at
from lightron_core.api.data import Findings, FormSetting, Tokenizer, Tokens
from lightron_core.api.family import NO_TARGET
from lightron_plugins.forms.chat.renderer import ChatRenderer
from lightron_plugins.forms.chat.template import Span
from lightron_plugins.forms.chat.turns import Rendered
from lightron_plugins.forms.examples import Conversation, Example, Text
from lightron_plugins.forms.messages import Turn
from lightron_plugins.forms.placeholders import Expanded, attach, expand
from lightron_plugins.forms.values import shared_length

_ANOTHER_TEMPLATE = "To learn calls, name a template that prints them in dataset.chat_template"


class Encoder:
    def __init__(self, setting: FormSetting, findings: Findings) -> None:
        self._given, self._setting, self._findings = setting.tokenizer, setting, findings

    @property
    def _tokenizer(self) -> Tokenizer:
        if self._given is None:
            raise LightronError(
                "model.tokenizer: the data is text, but the model has no tokenizer. "
                "Name one, or `bytes`."
            )
        self._findings.is_text = True
        return self._given

    @cached_property
    def _chat(self) -> ChatRenderer | None:
        """None if no template is in use."""
        tokenizer, template = self._tokenizer, self._setting.chat_template
        if not template or (template is True and not tokenizer.full.chat_template):
            return None
        source = None if template is True else str(template)
        arguments = self._setting.chat_template_kwargs
        return ChatRenderer(tokenizer.full, source, arguments, tokenizer.stop_ids)

    def stop_tokens(self) -> list[str]:
        if not self._chat:
            return []
        quirks = self._chat.quirks
        stops = [quirks.stop] if quirks.closes_turns else [quirks.stop, quirks.call_stop]
        return list(filter(None, stops))

    def encode(self, examples: list[tuple[str, Example]]) -> list[Tokens]:
        """Each example comes with its place. They are tokenised in one batch for each kind."""
        done = {n: e for n, (_, e) in enumerate(examples) if isinstance(e, Tokens)}
        texts = {n: e for n, (_, e) in enumerate(examples) if isinstance(e, Text)}
        done |= {n: self._encode_caption(texts.pop(n)) for n in list(texts) if texts[n].pictures}
        if texts:
            done |= zip(texts, self._encode_texts(list(texts.values())), strict=True)
        talks = {n: (p, e) for n, (p, e) in enumerate(examples) if isinstance(e, Conversation)}
        if talks:
            done |= zip(talks, self._encode_conversations(list(talks.values())), strict=True)
        return [done[number] for number in range(len(examples))]

    def encode_prompts(self, prompts: list[tuple[str, Example]]) -> list[Tokens]:
        """What comes before an answer. It has no end token, and ends in any generation prompt."""
        done = {n: e for n, (_, e) in enumerate(prompts) if isinstance(e, Tokens)}
        texts = {n: e.text for n, (_, e) in enumerate(prompts) if isinstance(e, Text)}
        talks = {n: (p, e) for n, (p, e) in enumerate(prompts) if isinstance(e, Conversation)}
        if talks and self._chat:
            texts |= zip(talks, self._chat.render_prompts(list(talks.values())), strict=True)
            self._findings.is_chat = True
        else:
            texts |= {n: _as_text(place, each, each.turns) for n, (place, each) in talks.items()}
        if texts:
            expanded = [self._expand(text, [], prompts[n][1]) for n, text in texts.items()]
            encoded = self._tokenizer.encode([each.text for each in expanded])
            for number, text, ids in zip(texts, expanded, encoded, strict=True):
                first = [] if number in talks and self._chat else self._missing_ends(ids)[0]
                done[number] = Tokens(joined(first, ids))
                if text.pictures:
                    [encoding] = self._tokenizer.encode_with_offsets([text.text])
                    done[number] = self._attach(done[number], encoding.offsets, len(first), text)
        return [done[number] for number in range(len(prompts))]

    def _expand(self, text: str, targets: list[Span], example: Any) -> Expanded:
        full = self._tokenizer.full if example.pictures else None
        return expand(text, targets, example.pictures, self._setting.processor, full)

    def _attach(self, tokens: Tokens, offsets: list[Span], shift: int, text: Expanded) -> Tokens:
        return attach(tokens, offsets, shift, text, self._setting.processor)

    def _encode_caption(self, text: Text) -> Tokens:
        whole = self._ending_at_eos(text.text)
        expanded = self._expand(whole, [(len(text.prompt), len(whole))], text)
        [encoding] = self._tokenizer.encode_with_offsets([expanded.text])
        return self._label(encoding, expanded, has_own_ends=False)

    def _encode_texts(self, texts: list[Text]) -> list[Tokens]:
        encoded = self._tokenizer.encode([self._ending_at_eos(text.text) for text in texts])
        examples = []
        for text, ids in zip(texts, encoded, strict=True):
            first, last = self._missing_ends(ids)
            whole = joined(first if text.opens else [], ids, last if text.closes else [])
            labels = None
            if text.prompt:
                [prompt_ids] = self._tokenizer.encode([text.prompt])
                known = len(first) + shared_length(prompt_ids, ids)
                labels = joined([NO_TARGET] * known, whole[known:])
            examples.append(Tokens(whole, labels, joins=not text.opens))
        return examples

    def _encode_conversations(self, conversations: list[tuple[str, Conversation]]) -> list[Tokens]:
        if self._chat:
            rendered = self._chat.render(conversations)
            self._findings.is_chat = True
            self._findings.is_revised |= self._tokenizer.has_processors_template
        else:
            rendered = [self._join(*each) for each in conversations]
        for (place, conversation), each in zip(conversations, rendered, strict=True):
            self._findings.is_revised |= (
                each.revised or conversation.has_history or bool(conversation.arguments)
            )
            self._findings.is_revised |= conversation.is_corrected
            if any(turn.has_weight for turn in conversation.turns):
                self._findings.warn("a turn's weight is neither 0 nor 1, and counts as 1", place)
            for kind in sorted(each.dropped):
                advice = _ANOTHER_TEMPLATE if kind == "a tool call" else ""
                self._findings.warn(f"the chat template drops {kind}", place, advice)
            if each.empty_answers:
                self._findings.warn("an answer is empty, and is not learned", place)
        expanded = [
            self._expand(each.text, each.targets, conversation)
            for (_, conversation), each in zip(conversations, rendered, strict=True)
        ]
        encoded = self._tokenizer.encode_with_offsets([each.text for each in expanded])
        # A template writes the first and last special tokens itself.
        return [
            self._label(encoding, each, has_own_ends=bool(self._chat))
            for each, encoding in zip(expanded, encoded, strict=True)
        ]

    def _join(self, place: str, conversation: Conversation) -> Rendered:
        """Without a template, a prompt and its completion stand end to end."""
        *before, last = conversation.turns
        prompt, answer = _as_text(place, conversation, before), last.message["content"]
        text = prompt + self._ending_at_eos(answer)
        return Rendered(text, [(len(prompt), len(text))], dropped=set())

    def _ending_at_eos(self, text: str) -> str:
        """White space after a text's own end token would hide that it has one."""
        eos = self._tokenizer.end_text
        return (
            text.rstrip() if eos and text[-1:].isspace() and text.rstrip().endswith(eos) else text
        )

    def _missing_ends(self, ids: Any) -> tuple[list[int], list[int]]:
        """The tokens to put before and after `ids`, unless the text has them already."""
        start, end = self._tokenizer.start_ids, self._tokenizer.end_ids
        has_start = bool(start) and list(ids[:1]) == start
        has_end = bool(end) and list(ids[-1:]) == end
        self._findings.is_revised |= has_start or has_end
        return [] if has_start else start, [] if has_end else end

    def _label(self, encoding: Any, text: Expanded, has_own_ends: bool) -> Tokens:
        ids, offsets = encoding.ids, encoding.offsets
        starts, ends = np.array(offsets, dtype=np.int64).reshape(-1, 2).T
        # For each token, the last span that begins before the token ends.
        firsts, lasts = np.array([(-1, -1), *text.targets], dtype=np.int64).T
        span_ends = lasts[np.searchsorted(firsts, ends, side="left") - 1]
        # A tokenizer that trims spaces from its offsets leaves a lone space empty, at its end.
        labels = np.where((starts < span_ends) | (ends == span_ends), ids, NO_TARGET)
        first, last = ([], []) if has_own_ends else self._missing_ends(ids)
        tokens = Tokens(joined(first, ids, last), joined([NO_TARGET] * len(first), labels, last))
        return self._attach(tokens, offsets, len(first), text)


def _as_text(place: str, conversation: Conversation, turns: list[Turn]) -> str:
    if conversation.needs_template or conversation.has_history:
        raise error_at(
            place,
            "messages need a chat template, and none is in use. Name a Jinja file in "
            "dataset.chat_template, or a tokenizer that has one in model.tokenizer",
        )
    return "\n\n".join(filter(None, (turn.message["content"] for turn in turns)))


def joined(*parts: list[int] | np.ndarray) -> np.ndarray:
    return np.concatenate(parts, dtype=np.int32, casting="unsafe")
