"""Finds each assistant turn in a rendered conversation.

Marks give the place of each message's words (see marks.py). A turn begins where the generation
prompt ends, so the few messages before it are rendered with that prompt, and what follows their
last mark is matched against the text. Its end is found in the same way. No turn needs a rendering
of everything before it, so the time is linear in the number of turns.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from os.path import commonprefix

from lightron_core.api import LightronError
from lightron_plugins.forms.chat.marks import MARK, Kind, Mark, Marker, Words
from lightron_plugins.forms.chat.quirks import TemplateQuirks
from lightron_plugins.forms.chat.template import (
    Span,
    Template,
    TemplateFailure,
    TemplateInputs,
    any_of,
)
from lightron_plugins.forms.messages import Turn

# If marks change what the template does, fewer are tried. Without any, time is quadratic.
_ATTEMPTS: list[tuple[Kind, ...]] = [("content", "reasoning", "call"), ("content",), ()]
_DROPPED = {"system": "a system prompt", "developer": "a system prompt", "tool": "a tool's result"}


@dataclass
class Rendered:
    text: str
    targets: list[Span]
    dropped: set[str]
    """The kinds of content that the template left out."""
    empty_answers: int = 0
    revised: bool = False
    """The first revision may have made another text of this conversation."""


def render_turns(
    template: Template, quirks: TemplateQuirks, turns: list[Turn], setting: TemplateInputs
) -> Rendered:
    return _Locator(template, quirks, turns, setting).locate()


class _Locator:
    def __init__(
        self, template: Template, quirks: TemplateQuirks, turns: list[Turn], setting: TemplateInputs
    ) -> None:
        self._template, self._quirks, self._turns, self._setting = template, quirks, turns, setting
        self._stops = any_of(template.stops | ({quirks.stop} - {""}))
        self._plain = [quirks.adapt(turn.message) for turn in turns]
        self._text = template.render(self._plain, setting)
        self._marks = self._place_marks()
        self._latest_user = self._latest("user")
        self._latest_assistant = self._latest("assistant")

    def locate(self) -> Rendered:
        result = Rendered(self._text, [], self._dropped())
        learned: list[Span] = []
        unlearned: list[Span] = []
        answers = self._answers()
        end = 0
        for number, before, own, limit in self._stretches():
            turn = self._turns[number]
            start = max(end, self._start(number, before, own))
            end = self._end(number, own[-1] if own else before, start, limit)
            if end == len(self._text) and not self._quirks.closes_turns:
                # The model stops by opening the next turn, which this conversation lacks.
                stop = self._quirks.call_stop if turn.calls else self._quirks.stop
                result.text += stop or self._template.eos
                result.revised = True
                end = len(result.text)
            spans = learned if turn.learned and number in answers else unlearned
            spans.append((start, end))
        result.empty_answers = sum(
            turn.role == "assistant" and turn.learned and number not in answers
            for number, turn in enumerate(self._turns)
        )
        if (tagged := self._template.generation_spans(self._plain, self._setting)) is not None:
            learned = [self._through_stop(span, result.text) for span in _apart(tagged, unlearned)]
        result.targets = _without(learned, sorted(self._unlearned_parts()))
        return result

    def _place_marks(self) -> list[Mark]:
        for kinds in _ATTEMPTS:
            self._kinds = kinds
            self._marker = Marker(kinds)
            marked = (self._marker.marked(*each) for each in enumerate(self._turns))
            self._marked = list(map(self._quirks.adapt, marked))
            text = self._try(range(len(self._turns))) if kinds else None
            if (
                text is not None
                and not MARK.search(self._text)
                and MARK.sub("", text) == self._text
            ):
                return list(self._marker.find(text))
        if any(not part.learned for turn in self._turns for part in turn.parts):
            raise LightronError("the chat template rewrites the text, so no part can be left out")
        return []

    def _try(self, numbers: range | list[int], prompts: bool = False) -> str | None:
        try:
            return self._template.render([self._marked[n] for n in numbers], self._setting, prompts)
        except TemplateFailure:
            return None

    def _words(self, mark: Mark) -> Words:
        return self._marker.words[mark.number // 2]

    def _latest(self, role: str) -> list[int]:
        """For each turn, the latest one with `role` up to it, or 0."""
        latest = [0]
        for number, turn in enumerate(self._turns):
            latest.append(number if turn.role == role else latest[-1])
        return latest[1:]

    def _stretches(self) -> Iterator[tuple[int, Mark | None, list[Mark], int]]:
        """For each stretch of an assistant's: its turn, the mark before it, its own marks, and
        the position of the next mark. A template may put a tool's result within a turn.
        """
        marks, found = self._marks, []
        after_last_mark: dict[int, int] = {}
        index = 0
        for number, run in groupby(marks, lambda mark: self._words(mark).turn):
            first = index
            index = index + len(list(run))
            after_last_mark[number] = index
            if self._turns[number].role == "assistant":
                found.append((first, index, number))
        index = 0
        for number, turn in enumerate(self._turns):
            index = after_last_mark.get(number, index)
            if turn.role == "assistant" and number not in after_last_mark:
                found.append((index, index, number))
        for first, stop, number in sorted(found):
            limit = marks[stop].position if stop < len(marks) else len(self._text)
            yield number, marks[first - 1] if first else None, marks[first:stop], limit

    def _following(self, mark: Mark | None, stop: int, prompts: bool) -> str | None:
        """What follows `mark` when the conversation ends before turn `stop`."""
        if mark is None:
            text = self._try(range(stop), prompts)
            return text and MARK.sub("", text)
        # Templates check the order of roles, so the excerpt has the system prompt, a user's turn
        # and, before a tool's result, its call.
        first = min(self._words(mark).turn, stop - 1)
        user = self._latest_user[first]
        if self._turns[first].role == "tool":
            first = self._latest_assistant[first]
        opening = [0] if self._turns[0].role in ("system", "developer") else []
        excerpt = sorted({*opening, user, *range(first, stop)})
        text = self._try(excerpt, prompts) or self._try(range(stop), prompts)
        return text and self._marker.text_after(mark, text)

    def _start(self, number: int, before: Mark | None, own: list[Mark]) -> int:
        start = before.position if before else 0
        stop = max(number, self._words(before).turn + 1) if before else number
        prompt = self._following(before, stop, prompts=True)
        if prompt is None:
            return own[0].position - len(self._words(own[0]).leading) if own else start
        matched = self._template.matching_length(prompt, self._text, start)
        if not self._kinds and number:
            said = str(self._turns[number - 1].message["content"]).strip().casefold()
            if said and said in prompt[matched:].casefold():
                raise LightronError(
                    "the chat template rewrites earlier turns and their text, so the assistant's "
                    "cannot be found. Put {% generation %} tags round them"
                )
        return min(start + matched, own[0].position) if own else start + matched

    def _end(self, number: int, last: Mark | None, start: int, limit: int) -> int:
        text, template = self._text, self._template
        origin = last.position if last else 0
        closing = self._following(last, number + 1, prompts=False) or ""
        matched = template.matching_length(closing, text, origin)
        words_end = max(start, origin)
        end = max(start, min(limit, origin + matched))
        is_whole = bool(closing.strip()) and not closing[matched:].strip()
        if stop := self._stops.search(text, words_end, end if is_whole else limit):
            return stop.end()
        tokens = list(template.special.finditer(text, words_end, end))
        if is_whole and tokens and self._quirks.closes_turns:
            return self._through_closing_tokens(tokens[-1].end(), limit)
        is_open = not self._quirks.closes_turns or (last and self._words(last).kind == "call")
        following = template.special.match(text, _skip_space(text, end), limit)
        return following.end() if following and is_open else end

    def _through_closing_tokens(self, end: int, limit: int) -> int:
        """A template may close a later call with more tokens than it does in an excerpt."""
        position = end
        while token := self._template.special.match(self._text, position, limit):
            position = token.end()
            if self._stops.fullmatch(token[0]):
                return position
        return end

    def _through_stop(self, span: Span, text: str) -> Span:
        """Tags that end just before the stop token would never teach the model to stop."""
        start, end = span
        stop = self._stops.match(text, _skip_space(text, end))
        return (start, stop.end()) if stop and not self._stops.search(text, start, end) else span

    def _answers(self) -> set[int]:
        """The turns of which some content or call is in the text."""
        shown = {w.turn for w in map(self._words, self._marks) if w.kind != "reasoning"}
        unmarked_calls = "call" not in self._kinds or not self._quirks.shows_call_names
        for number, turn in enumerate(self._turns):
            if turn.calls and unmarked_calls and self._quirks.shows_calls:
                shown.add(number)
            if not self._kinds and str(turn.message["content"]).strip():
                shown.add(number)
        return shown

    def _dropped(self) -> set[str]:
        quirks = self._quirks
        found = {mark.number for mark in self._marks}
        dropped = {"the list of tools"} if self._setting.tools and not quirks.shows_tools else set()
        if not quirks.shows_calls and any(turn.calls for turn in self._turns):
            dropped.add("a tool call")
        # Several keys may hold the same reasoning, and a template reads one of them.
        reasoned = {w.turn for w in map(self._words, self._marks) if w.kind == "reasoning"}
        for index, words in enumerate(self._marker.words):
            role = self._turns[words.turn].role
            if 2 * index in found:
                continue
            if words.kind == "call":
                if quirks.shows_call_names:
                    dropped.add("a tool call")
            elif words.kind == "reasoning":
                if words.turn not in reasoned:
                    dropped.add("reasoning")
            elif role == "assistant" and (2 * index + 1 in found or "think" in words.leading):
                dropped.add("reasoning")
            else:
                dropped.add(_DROPPED.get(role, f"the text of a turn of the {role}"))
        return dropped

    def _unlearned_parts(self) -> Iterator[Span]:
        borders: dict[int, list[int]] = defaultdict(list)
        for mark in self._marks:
            if not self._words(mark).learned:
                borders[mark.number // 2].append(mark.position)
        for index, positions in borders.items():
            words = self._marker.words[index]
            start = positions[0]
            end = positions[-1]
            before = self._text[max(0, start - len(words.leading)) : start]
            start -= len(commonprefix([before[::-1], words.leading[::-1]]))  # noqa: RUF071
            yield start, end + self._template.matching_length(words.trailing, self._text, end)


def _skip_space(text: str, position: int) -> int:
    while position < len(text) and text[position].isspace():
        position += 1
    return position


def _apart(spans: list[Span], others: list[Span]) -> list[Span]:
    """The spans that overlap none of `others`. Both lists are in order."""
    starts = [start for start, _ in others]

    def overlaps(start: int, end: int) -> bool:
        index = bisect_left(starts, end)
        return index > 0 and others[index - 1][1] > start

    return [span for span in spans if not overlaps(*span)]


def _without(spans: list[Span], holes: list[Span]) -> list[Span]:
    """`spans` with `holes` cut out. Both lists are in order."""
    pieces, index = [], 0
    for start, end in spans:
        while index < len(holes) and holes[index][0] < end:
            pieces.append((start, holes[index][0]))
            start = max(start, holes[index][1])
            index = index + 1
        pieces.append((start, end))
    return [(start, end) for start, end in pieces if start < end]
