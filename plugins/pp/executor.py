"""Runs one rank's turns of a step."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightron_core.api.parallel import Chunk, Handle, Step
from lightron_plugins.pp.links import Links
from lightron_plugins.pp.schedules import Action
from lightron_plugins.pp.timeline import as_message, awaited_by
from lightron_plugins.pp.transfers import Routes, Turn

_PARTS: dict[str, Any] = {"B": "all", "I": "inputs", "W": "weights"}


class Executor:
    def __init__(
        self,
        programs: list[list[Turn]],
        rank: int,
        chunks: list[Chunk],
        links: Links,
        device: torch.device,
    ) -> None:
        self._program = programs[rank]
        self._rank = rank
        self._chunks = chunks
        self._links, self._device = links, device
        self._routes = Routes([[turn.action for turn in each] for each in programs], len(chunks))
        self._turn_of = {
            as_message(turn.action): n for each in programs for n, turn in enumerate(each)
        }
        self._coming: dict[Action, Callable[[], list[Tensor]]] = {}
        self._sent: dict[tuple[int, int], list[Handle]] = {}  # by the rank and turn that read them

    def run(self, step: Step) -> None:
        for receives, action in self._program:
            for message in receives:
                link = self._links[message.kind, self._routes.sender(message), self._rank]
                self._coming[message] = link.receive(message.micro_batch, self._device)
            self._pass_on(as_message(action), self._compute(step, action))
        self._finish_sends(list(self._sent))

    def _compute(self, step: Step, action: Action) -> list[Tensor]:
        chunk = self._chunks[action.stage]
        awaited = awaited_by(action, len(self._chunks))
        tensors = self._take(awaited) if awaited else []
        if action.kind == "F":
            return step.forward(chunk, action.micro_batch, tensors)
        return step.backward(chunk, action.micro_batch, tensors, _PARTS[action.kind])

    def _take(self, message: Action) -> list[Tensor]:
        tensors = self._coming.pop(message)()
        # This message proves that its sender has read our earlier sends, so they can be freed.
        sender = self._routes.sender(message)
        turn = self._turn_of[message]
        self._finish_sends([(r, t) for r, t in self._sent if r == sender and t <= turn])
        return tensors

    def _pass_on(self, message: Action, tensors: list[Tensor]) -> None:
        reader = self._routes.reader(message)
        receiver = self._routes.receiver(message)
        if reader and receiver is None:
            self._coming[message] = lambda: tensors
        elif reader and receiver is not None:
            link = self._links[message.kind, self._rank, receiver]
            handles = link.send(message.micro_batch, tensors)
            self._sent[receiver, self._turn_of[as_message(reader)]] = handles

    def _finish_sends(self, readings: list[tuple[int, int]]) -> None:
        for reading in readings:
            for handle in self._sent.pop(reading):
                handle.wait()
