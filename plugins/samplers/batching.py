"""Continuous batching: which answers are in the slots, and what the next pass computes.

Answers that are being written fill the first slots. A finished one leaves, and the last one moves
into its place. A waiting group enters once there is room for all of it, so that its prompt is read
only once.
"""

from collections import deque
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch

from lightron_core.api.data import Attachment, shifted, with_attachments
from lightron_core.api.family import (
    NO_TARGET,
    PADDING,
    START,
    PromptPass,
    PromptSlot,
    States,
    TokenPass,
    to_device,
)
from lightron_core.api.sampling import Answer, Query

_ROUND_SLOTS = 8
_ROUND_COLUMNS = {"cpu": 8, "cuda": 256}


@dataclass(eq=False)
class Draft:
    """An answer that is being written."""

    query: Query
    seed: int
    answer: Answer = field(default_factory=Answer)

    @property
    def length(self) -> int:
        return len(self.query.ids) + len(self.answer.ids)

    @property
    def is_finished(self) -> bool:
        return self.answer.finish == "stop" or len(self.answer.ids) == self.query.max_new_tokens

    def add(self, token: float, logprob: float, entropy: float) -> None:
        self.answer.ids.append(int(token))
        self.answer.logprobs.append(logprob)
        self.answer.entropies.append(entropy)
        if token in self.query.stop_ids:
            self.answer.finish = "stop"


class Pass(NamedTuple):
    row: dict[str, np.ndarray]
    """Its targets mark the tokens whose logits are wanted."""
    sampling: Any
    drafts: list[Draft]
    """Each gets a token."""
    logits_rows: list[int]
    """For each of them: from which of the wanted logits."""


class Batcher:
    def __init__(
        self,
        groups: Iterable[list[Draft]],
        states: States,
        pass_tokens: int,
        borders: Container[int],
        device: torch.device,
    ) -> None:
        """An answer that outgrows a length among `borders` is read again from its start."""
        self._waiting = deque(groups)
        self._running: list[Draft] = []  # by slot
        self._states, self._pass_tokens = states, pass_tokens
        self._borders, self._device = borders, device

    @property
    def has_work(self) -> bool:
        return bool(self._waiting or self._running)

    def next_pass(self) -> Pass:
        """Without work it is a row of padding, since other ranks may need this one to take part."""
        entering = self._entering()
        return self._token_pass() if self._running and not entering else self._prompt_pass(entering)

    def finish_pass(self, done: Pass, draws: Sequence[Sequence[float]]) -> None:
        for draft, drawn in zip(done.drafts, draws, strict=True):
            draft.add(*drawn)
        if isinstance(done.sampling, PromptPass):
            for number, (columns, slot) in enumerate(done.sampling.prompts):
                if (count := done.logits_rows.count(number)) > 1:
                    others = slice(slot + 1, slot + count)
                    self._states.copy(slot, others, columns.stop - columns.start)
        for slot, draft in reversed(list(enumerate(self._running))):
            is_outdated = not draft.is_finished and draft.length - 1 in self._borders
            if is_outdated:
                self._waiting.appendleft([draft])
            if is_outdated or draft.is_finished:
                self._free(slot)

    def _free(self, slot: int) -> None:
        last = self._running.pop()
        if slot < len(self._running):
            self._running[slot] = last
            self._states.copy(len(self._running), slice(slot, slot + 1), last.length)

    def _entering(self) -> list[list[Draft]]:
        entering: list[list[Draft]] = []
        slots = self._states.slots
        free, tokens = slots - len(self._running), 0
        while self._waiting and min(len(self._waiting[0]), slots) <= free:
            tokens += self._waiting[0][0].length
            if entering and tokens > self._pass_tokens:
                break
            group = self._waiting.popleft()
            if len(group) > slots:
                self._waiting.appendleft(group[slots:])
            entering.append(group[:slots])
            free -= len(entering[-1])
        return entering

    def _prompt_pass(self, groups: list[list[Draft]]) -> Pass:
        texts = [group[0].query.ids + group[0].answer.ids for group in groups]
        ends = list(accumulate(map(len, texts)))
        prompts = []
        for group, text, end in zip(groups, texts, ends, strict=True):
            prompts.append(PromptSlot(slice(end - len(text), end), len(self._running)))
            self._running += group
        ids = np.concatenate(texts or [[0]])
        positions = np.concatenate(
            [np.arange(len(text)) for text in texts] or [np.array([PADDING])]
        )
        targets = np.full_like(ids, NO_TARGET)
        targets[[end - 1 for end in ends]] = 0
        attached: dict[int, Attachment] = {}
        for group, prompt in zip(groups, prompts, strict=True):
            attached |= shifted(group[0].query.attachments, prompt.columns.start)
        row = {"input_ids": ids, "positions": positions, "targets": targets}
        return Pass(
            with_attachments(row, attached, np.arange(len(ids))),
            PromptPass(self._states, prompts),
            [draft for group in groups for draft in group],
            [number for number, group in enumerate(groups) for _ in group],
        )

    def _token_pass(self) -> Pass:
        drafts, count = list(self._running), len(self._running)
        slots = min(self._states.slots, rounded_slots(count))
        ids, positions = np.zeros(slots, np.int64), np.zeros(slots, np.int64)
        ids[:count] = [draft.answer.ids[-1] for draft in drafts]
        positions[:count] = [draft.length - 1 for draft in drafts]
        unit = _ROUND_COLUMNS[self._device.type]
        reach = int(positions.max() // unit + 1) * unit
        on_device = to_device(torch.tensor(positions), self._device)
        sampling = TokenPass(self._states, on_device, reach, [d.query.attachments for d in drafts])
        positions[count:] = PADDING
        row = {"input_ids": ids, "positions": positions, "targets": np.zeros_like(ids)}
        row[START] = np.arange(slots)
        return Pass(row, sampling, drafts, list(range(count)))


def rounded_slots(count: int) -> int:
    """A power of two or a round number, so that a GPU meets few shapes."""
    return 1 << (count - 1).bit_length() if count < _ROUND_SLOTS else count + -count % _ROUND_SLOTS
