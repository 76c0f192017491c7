"""Moves tensors between the ranks of neighbouring stages."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from lightron_core.api.parallel import Axis, Context, Group, Handle, receive_shapes, send_shapes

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

    def receive(self, micro_batch: int, device: torch.device) -> Callable[[], list[Tensor]]:
        """Post the receive. Returns the function that waits for the tensors."""
        peer = 1 - self.pair.index
        ranks = self.sharers.size
        tensors = receive_shapes(self.pair, peer, micro_batch, device)
        shares = (
            tensors if ranks == 1 else [t.new_empty(math.ceil(t.numel() / ranks)) for t in tensors]
        )
        handle = self.pair.exchange("activation", receives=[(peer, share) for share in shares])

        def arrived() -> list[Tensor]:
            handle.wait()
            return tensors if ranks == 1 else list(map(self._rejoin, shares, tensors))

        return arrived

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
    mesh = ctx.mesh
    own = axis.coordinate(ctx.mesh.rank)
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
