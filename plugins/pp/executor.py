"""Runs one rank's list of actions, and moves tensors between stages."""

from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightron_core import Axis, Chunk, Context, Group, Handle, Step, receive_shapes, send_shapes
from lightron_plugins.pp.schedules import Action
from lightron_plugins.pp.timeline import Plans, as_message, awaited_by

_PARTS: dict[str, Any] = {"B": "all", "I": "inputs", "W": "weights"}
_ALL_CHANNELS = 1 << 22  # elements of a message that NCCL spreads as widely as it can


@dataclass
class Link:
    """One direction between two neighbours. Ranks in `sharers` hold equal tensors to send."""

    pair: Group
    sharers: Group
    sends: bool
    """Whether this rank is the sending end."""

    def connect(self, device: torch.device) -> None:
        """In a first message NCCL blocks the host until the peer comes, as no schedule expects."""
        probe = torch.full([_ALL_CHANNELS], self.sends, dtype=torch.float32, device=device)
        ends = {"sends" if self.sends else "receives": [(1 - self.pair.index, probe)]}
        self.pair.exchange("shape", **ends).wait()
        if not probe[-1]:  # reading it also waits for the device
            raise RuntimeError(f"the first message on {self.pair.name} did not arrive")

    def send(self, micro_batch: int, tensors: Sequence[Tensor]) -> list[Handle]:
        peer = 1 - self.pair.index
        shares = [(peer, self._share(tensor)) for tensor in tensors]
        return [
            send_shapes(self.pair, peer, micro_batch, tensors),
            self.pair.exchange("activation", sends=shares),
        ]

    def receive(self, micro_batch: int, device: torch.device) -> list[Tensor]:
        peer, ranks = 1 - self.pair.index, self.sharers.size
        tensors = receive_shapes(self.pair, peer, micro_batch, device)
        shares = tensors if ranks == 1 else [t.new_empty(-(-t.numel() // ranks)) for t in tensors]
        self.pair.exchange("activation", receives=[(peer, share) for share in shares]).wait()
        return tensors if ranks == 1 else list(map(self._rejoin, shares, tensors))

    def _share(self, tensor: Tensor) -> Tensor:
        ranks = self.sharers.size
        if ranks == 1:
            return tensor
        padded = F.pad(tensor.flatten(), (0, -tensor.numel() % ranks))
        return padded.view(ranks, -1)[self.sharers.index]

    def _rejoin(self, share: Tensor, like: Tensor) -> Tensor:
        whole = share.new_empty(self.sharers.size * len(share))
        self.sharers.all_gather(whole, share, "activation").wait()
        return whole[: like.numel()].view_as(like)


Links = dict[tuple[str, int, int], Link]


def make_links(ctx: Context, axis: Axis, placement: list[int]) -> Links:
    """This rank's links, by the kind of their messages (F or B), the sender and the receiver."""
    mesh, own = ctx.mesh, axis.coordinate(ctx.mesh.rank)
    sharers = mesh.group(*(each for each in mesh.axes.values() if each.copies_activations))
    links: Links = {}
    for number, matching in enumerate(_matchings(placement)):
        for kind in "FB":
            group = mesh.group(axis.restricted(*matching), tag=f"{kind}{number}")
            for pair in matching:
                sender, receiver = pair if kind == "F" else reversed(pair)
                if own in pair:
                    links[kind, sender, receiver] = Link(group, sharers, sends=sender == own)
    return links


def _matchings(placement: list[int]) -> list[list[tuple[int, int]]]:
    """The ranks of neighbouring stages. Pairs in one set share no rank, and are made at once."""
    matchings: list[list[tuple[int, int]]] = []
    for pair in dict.fromkeys(pair for pair in pairwise(placement) if pair[0] != pair[1]):
        free = [each for each in matchings if all(set(pair).isdisjoint(taken) for taken in each)]
        if free:
            free[0].append(pair)
        else:
            matchings.append([pair])
    return matchings


class Executor:
    """One step of one rank."""

    def __init__(
        self,
        plans: Plans,
        rank: int,
        chunks: list[Chunk],
        links: Links,
        device: torch.device,
    ) -> None:
        self._plans, self._rank, self._chunks = plans, rank, chunks
        self._links, self._device = links, device
        self._turn = {as_message(action): n for plan in plans for n, action in enumerate(plan)}
        self._reader = {awaited_by(a, len(chunks)): as_message(a) for plan in plans for a in plan}
        self._homes = {action.stage: home for home, plan in enumerate(plans) for action in plan}
        self._expected: dict[tuple[str, int], deque[Action]] = defaultdict(deque)
        for message in self._turn:  # in the order in which each rank sends
            if (reader := self._reader.get(message)) and self._home(reader) == rank:
                self._expected[message.kind, self._home(message)].append(message)
        self._arrived: dict[Action, list[Tensor]] = {}
        self._in_flight: dict[Action, list[Handle]] = {}  # by the action that will read them

    def run(self, step: Step) -> None:
        for action in self._plans[self._rank]:
            chunk, index = self._chunks[action.stage], action.micro_batch
            awaited = awaited_by(action, len(self._chunks))
            tensors = self._receive(awaited) if awaited else []
            if action.kind == "F":
                tensors = step.forward(chunk, index, tensors)
            else:
                tensors = step.backward(chunk, index, tensors, _PARTS[action.kind])
            reader = self._reader.get(message := as_message(action))
            if reader and self._home(reader) == self._rank:
                self._arrived[message] = tensors
            elif reader:
                link = self._links[message.kind, self._rank, self._home(reader)]
                self._in_flight[reader] = link.send(index, tensors)
        self._release(list(self._in_flight))

    def _home(self, action: Action) -> int:
        return self._homes[action.stage]

    def _receive(self, message: Action) -> list[Tensor]:
        sender = self._home(message)
        while message not in self._arrived:
            link = self._links[message.kind, sender, self._rank]
            coming = self._expected[message.kind, sender].popleft()
            self._arrived[coming] = link.receive(coming.micro_batch, self._device)
        # This message proves that the sender received our earlier sends, so they can be freed.
        turn = self._turn[message]
        self._release(
            [a for a in self._in_flight if self._home(a) == sender and self._turn[a] <= turn]
        )
        return self._arrived.pop(message)

    def _release(self, readers: list[Action]) -> None:
        for reader in readers:
            for handle in self._in_flight.pop(reader):
                handle.wait()
