"""The tokens that stand for pictures: written into a text, and found again among its ids."""

import re
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lightron_core.api import LightronError, counted, error_at
from lightron_core.api.data import Attachment, Processor, Tokens
from lightron_core.api.family import NO_TARGET
from lightron_plugins.forms.chat.template import Span
from lightron_plugins.forms.messages import PICTURE


@dataclass
class Expanded:
    text: str
    targets: list[Span]
    pictures: Sequence[tuple[Span, Attachment]] = ()


def expand(
    text: str, targets: list[Span], pictures: Sequence[Attachment], processor: Any, tokenizer: Any
) -> Expanded:
    """Each PICTURE, or each marker that a chat template has printed, becomes its placeholders."""
    if not pictures:
        return Expanded(text, targets)
    place = pictures[0].place
    before, marker, after = processor.marker(tokenizer)
    if None in (before, marker, after):
        raise error_at(place, "the tokenizer has no token for this model's pictures")
    found = list(re.finditer(f"{PICTURE}|{re.escape(marker)}", text))
    if len(found) != len(pictures):
        raise error_at(
            place,
            f"it has {counted(len(pictures), 'picture')}, and after the chat template its text has "
            f"{marker} {counted(len(found), 'time')}",
        )
    pieces, spans, growth, done = [], [], [0], 0
    for match, picture in zip(found, pictures, strict=True):
        own = processor.expanded(picture, tokenizer)
        own = before + own + after if match[0] == PICTURE else own
        pieces += [text[done : match.start()], own]
        # White space at its ends may share a token with the text beside it.
        start = match.start() + growth[-1]
        spans.append((start + len(own) - len(own.lstrip()), start + len(own.rstrip())))
        growth.append(growth[-1] + len(own) - len(match[0]))
        done = match.end()
    ends = [match.end() for match in found]
    moved = [
        (a + growth[bisect_right(ends, a)], b + growth[bisect_right(ends, b)]) for a, b in targets
    ]
    return Expanded("".join([*pieces, text[done:]]), moved, list(zip(spans, pictures, strict=True)))


def attach(
    tokens: Tokens, offsets: Sequence[Span], shift: int, text: Expanded, processor: Processor | None
) -> Tokens:
    """`offsets` are those in `text` of the tokens from `shift` on."""
    if not (text.pictures and processor):
        return tokens
    starts, ends = np.array(offsets).T
    attached = {}
    for (first, last), picture in text.pictures:
        own = np.flatnonzero((ends > first) & (starts < last)) + shift
        if (tokens.ids[own] == processor.placeholder_id).sum() != picture.details["placeholders"]:
            raise error_at(
                picture.place, "the tokenizer does not keep a picture's placeholders whole"
            )
        attached[int(own[0])] = replace(picture, length=int(own[-1] - own[0]) + 1)
    return _with_pictures(tokens, attached)


def among_ids(
    tokens: Tokens, pictures: Sequence[Attachment] | Mapping[int, Attachment], placeholder_id: int
) -> Tokens:
    """For ids that have their placeholders already."""
    if isinstance(pictures, Mapping):
        return _with_pictures(tokens, dict(pictures))
    columns = np.flatnonzero(tokens.ids == placeholder_id)
    counts = [picture.details["placeholders"] for picture in pictures]
    if len(columns) != sum(counts):
        raise LightronError(
            f"its ids have {counted(len(columns), 'placeholder')} for images ({placeholder_id}), "
            f"and the processor makes {sum(counts)} of its {counted(len(counts), 'picture')}"
        )
    shares = zip(np.split(columns, np.cumsum(counts)[:-1]), pictures, strict=False)
    attached = {
        int(own[0]): replace(each, length=int(own[-1] - own[0]) + 1) for own, each in shares
    }
    return _with_pictures(tokens, attached)


def _with_pictures(tokens: Tokens, attached: dict[int, Attachment]) -> Tokens:
    if not attached:
        return tokens
    labels = (tokens.ids if tokens.labels is None else tokens.labels).copy()
    for start, picture in attached.items():
        labels[start : start + picture.length] = NO_TARGET
    return replace(tokens, labels=labels, attachments=attached)
