"""From examples to token ids and labels."""

from collections.abc import Container
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from lightron_core.batches import NO_TARGET, SIDE
from lightron_core.config.data import DatasetOptions
from lightron_core.data.chat.renderer import ChatRenderer
from lightron_core.data.chat.template import Span
from lightron_core.data.chat.turns import Rendered
from lightron_core.data.examples import Conversation, Example, Numbers, Pair, Text, Tokens
from lightron_core.data.values import error_at, shared_length
from lightron_core.errors import LightronError, counted
from lightron_core.loading.tokenizer import Tokenizer
from lightron_core.remote import as_path
from lightron_core.textfile import open_text

_MAX_TEMPLATE = 1 << 20
_ANOTHER_TEMPLATE = ". To learn calls, name a template that prints them in dataset.chat_template"


@dataclass(frozen=True)
class ChatSettings:
    template: bool | str
    """Whether to use the tokenizer's template, or the text of another."""
    arguments: dict[str, Any]

    @staticmethod
    def of(dataset: DatasetOptions) -> "ChatSettings":
        template = dataset.chat_template
        if isinstance(template, str):
            with open_text(as_path(template)) as stream:
                text = stream.read(_MAX_TEMPLATE + 1)
            if len(text) > _MAX_TEMPLATE:
                raise error_at(template, f"a chat template may have {_MAX_TEMPLATE >> 20} MiB")
            template = text
        return ChatSettings(template, dataset.chat_template_kwargs)

    def renderer(self, tokenizer: Tokenizer) -> ChatRenderer | None:
        """None if no template is in use."""
        if not self.template or (self.template is True and not tokenizer.full.chat_template):
            return None
        source = None if self.template is True else str(self.template)
        return ChatRenderer(tokenizer.full, source, self.arguments, tokenizer.stop_ids)


class Notices:
    """Warnings about examples. Each is given once, with a count and the first place."""

    def __init__(self) -> None:
        self._found: dict[str, tuple[int, str]] = {}

    @property
    def kinds(self) -> list[str]:
        return list(self._found)

    def add(self, what: str, place: str) -> None:
        count, first = self._found.get(what, (0, place))
        self._found[what] = count + 1, first

    def warnings(self, but: Container[str] = ()) -> list[str]:
        lines = []
        for what, (count, place) in self._found.items():
            if what in but:
                continue
            advice = _ANOTHER_TEMPLATE if what == "the chat template drops a tool call" else ""
            lines.append(f"{what}: in {counted(count, 'example')}, first at {place}{advice}")
        return lines


class Encoder:
    def __init__(
        self, tokenizer: Tokenizer | None, chat: ChatSettings, side_length: int, overlong: str
    ) -> None:
        """One answer of a pair, with its prompt, may have `side_length` tokens."""
        self._given, self._settings = tokenizer, chat
        self._side_length, self._overlong = side_length, overlong
        self.notices = Notices()
        self.used_tokenizer = self.used_template = False
        self.revised = False
        """Whether an earlier release may have made other ids of some example."""

    @property
    def _tokenizer(self) -> Tokenizer:
        if self._given is None:
            raise LightronError(
                "model.tokenizer: the data is text, but the model has no tokenizer. "
                "Name one, or `bytes`."
            )
        self.used_tokenizer = True
        return self._given

    @cached_property
    def _chat(self) -> ChatRenderer | None:
        return self._settings.renderer(self._tokenizer)

    def encode(self, examples: list[tuple[str, Example, Numbers]]) -> list[Tokens]:
        """Each example comes with its place and its numbers. One that is dropped has no ids."""
        sides: list[tuple[str, Example]] = []
        for place, example, _ in examples:
            if isinstance(example, Pair):
                sides += [(place, example.chosen), (place, example.rejected)]
            else:
                sides.append((place, example))
        encoded = iter(self._encode_all(sides))
        done = []
        for place, example, numbers in examples:
            tokens = next(encoded)
            if isinstance(example, Pair):
                tokens = self._end_to_end(place, [tokens, next(encoded)])
                self.revised = True
                for warning in example.warnings:
                    self.notices.add(warning, place)
            for name, values in numbers.items():
                if values.ndim and len(values) != len(tokens.ids):
                    count = len(tokens.ids)
                    raise error_at(place, f"`{name}` has {len(values)} numbers for {count} tokens")
                tokens.fields[name] = np.broadcast_to(values, tokens.ids.shape)
            done.append(tokens)
        return done

    def _end_to_end(self, place: str, sides: list[Tokens]) -> Tokens:
        """A pair is one example, so that no packing parts it."""
        limit = self._side_length
        longest = max(len(side.ids) for side in sides)
        if longest > limit and self._overlong in ("error", "split"):
            raise error_at(
                place,
                f"prompt and answer have {longest} tokens, and training.seq_length is {limit}. "
                "Raise it, or set dataset.overlong to truncate or drop",
            )
        if longest > limit:
            self.notices.add(f"a pair is too long ({self._overlong})", place)
            limit = 0 if self._overlong == "drop" else limit
        ids = [side.ids[:limit] for side in sides]
        labels = [
            (side.ids if side.labels is None else side.labels)[:limit].copy() for side in sides
        ]
        labels[1][:1] = NO_TARGET  # it does not follow from the other answer
        if limit and any((each[1:] == NO_TARGET).all() for each in labels):
            # It would have the best reward that there is, wherever a mean is taken.
            self.notices.add("a pair is left out, since one of its answers has no target", place)
            ids, labels = ([each[:0] for each in both] for both in (ids, labels))
        side_of = np.repeat(np.array([0, 1], dtype=np.float32), list(map(len, ids)))
        return Tokens(_joined(*ids), _joined(*labels), fields={SIDE: side_of})

    def _encode_all(self, examples: list[tuple[str, Example]]) -> list[Tokens]:
        """In one batch for each kind."""
        done = {n: e for n, (_, e) in enumerate(examples) if isinstance(e, Tokens)}
        if texts := {n: e for n, (_, e) in enumerate(examples) if isinstance(e, Text)}:
            done |= zip(texts, self._encode_texts(list(texts.values())), strict=True)
        talks = {n: (p, e) for n, (p, e) in enumerate(examples) if isinstance(e, Conversation)}
        if talks:
            done |= zip(talks, self._encode_conversations(list(talks.values())), strict=True)
        return [done[number] for number in range(len(examples))]

    def _encode_texts(self, texts: list[Text]) -> list[Tokens]:
        encoded = self._tokenizer.encode([self._ending_at_eos(text.text) for text in texts])
        examples = []
        for text, ids in zip(texts, encoded, strict=True):
            first, last = self._missing_ends(ids)
            whole = _joined(first if text.opens else [], ids, last if text.closes else [])
            labels = None
            if text.prompt:
                [asked] = self._tokenizer.encode([text.prompt])
                known = len(first) + shared_length(asked, ids)
                labels = _joined([NO_TARGET] * known, whole[known:])
            examples.append(Tokens(whole, labels, joins=not text.opens))
        return examples

    def _encode_conversations(self, conversations: list[tuple[str, Conversation]]) -> list[Tokens]:
        if self._chat:
            rendered = self._chat.render(conversations)
            self.used_template = True
            self.revised |= self._tokenizer.has_processors_template
        else:
            rendered = [self._join(*each) for each in conversations]
        for (place, conversation), each in zip(conversations, rendered, strict=True):
            self.revised |= each.revised or conversation.has_history or bool(conversation.arguments)
            self.revised |= conversation.is_corrected
            if any(turn.has_weight for turn in conversation.turns):
                self.notices.add("a turn's weight is neither 0 nor 1, and counts as 1", place)
            for kind in sorted(each.dropped):
                self.notices.add(f"the chat template drops {kind}", place)
            if each.empty_answers:
                self.notices.add("an answer is empty, and is not learned", place)
        encoded = self._tokenizer.encode_with_offsets([each.text for each in rendered])
        return [
            self._label(encoding.ids, encoding.offsets, each.targets)
            for each, encoding in zip(rendered, encoded, strict=True)
        ]

    def _join(self, place: str, conversation: Conversation) -> Rendered:
        """Without a template, a prompt and its completion stand end to end."""
        if conversation.needs_template or conversation.has_history:
            raise error_at(
                place,
                "messages need a chat template, and none is in use. Name a Jinja file in "
                "dataset.chat_template, or a tokenizer that has one in model.tokenizer",
            )
        *before, answer = (turn.message["content"] for turn in conversation.turns)
        prompt = "\n\n".join(filter(None, before))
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
        self.revised |= has_start or has_end
        return [] if has_start else start, [] if has_end else end

    def _label(self, ids: list[int], offsets: list[Span], targets: list[Span]) -> Tokens:
        starts, ends = np.array(offsets, dtype=np.int64).reshape(-1, 2).T
        # For each token, the last span that begins before the token ends.
        firsts, lasts = np.array([(-1, -1), *targets], dtype=np.int64).T
        span_ends = lasts[np.searchsorted(firsts, ends, side="left") - 1]
        # A tokenizer that trims spaces from its offsets leaves a lone space empty, at its end.
        labels = np.where((starts < span_ends) | (ends == span_ends), ids, NO_TARGET)
        # A template writes the first and last special tokens itself.
        first, last = ([], []) if self._chat else self._missing_ends(ids)
        return Tokens(_joined(first, ids, last), _joined([NO_TARGET] * len(first), labels, last))


def _joined(*parts: list[int] | np.ndarray) -> np.ndarray:
    return np.concatenate(parts, dtype=np.int32, casting="unsafe")
