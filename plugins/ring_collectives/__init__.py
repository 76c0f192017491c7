"""A transport: all-gather, reduce-scatter and all-reduce as rings of sends and receives.

The data is cut into one piece a rank, and in each of size - 1 turns every rank passes one piece to
the next. To gather, it passes on what it has just received. To reduce, it first adds its own part,
so that each piece has met every rank when it arrives home. An all-reduce is the one and then the
other; each piece is summed on one rank, so all ranks end with the same bits.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from lightron_core.api.parallel import Context, Handle, Plugin, Request, hookimpl


class RingCollectives(Plugin):
    """Carry out collectives as rings of sends and receives."""

    handles_shared_prompts = True

    @hookimpl
    def communicate(self, ctx: Context, request: Request) -> Handle | None:
        size, own = request.group.size, request.group.index
        match request.operation:
            case "all_gather":
                pieces = request.output.tensor_split(size)
                pieces[own].copy_(request.input)
                self._gather(ctx, request, pieces)
            case "reduce_scatter":
                request.output.copy_(self._reduce(ctx, request, request.input.tensor_split(size)))
            case "all_reduce":
                pieces = request.output.tensor_split(size)
                pieces[own].copy_(self._reduce(ctx, request, pieces))
                self._gather(ctx, request, pieces)
            case _:
                return None
        return Handle()

    def _gather(self, ctx: Context, request: Request, pieces: Sequence[Tensor]) -> None:
        behind = request.group.neighbour
        for turn in range(len(pieces) - 1):
            self._turn(ctx, request, pieces[behind(-turn)], pieces[behind(-turn - 1)])

    def _reduce(self, ctx: Context, request: Request, pieces: Sequence[Tensor]) -> Tensor:
        """The sum of this rank's piece over all ranks."""
        behind = request.group.neighbour
        total = pieces[behind(-1)]
        for turn in range(len(pieces) - 1):
            own_part = pieces[behind(-turn - 2)]
            arriving = torch.empty_like(own_part)
            self._turn(ctx, request, total, arriving)
            total = arriving.add_(own_part)
        return total

    def _turn(self, ctx: Context, request: Request, leaving: Tensor, arriving: Tensor) -> None:
        group = request.group
        sends = [(group.neighbour(1), leaving)] if leaving.numel() else []
        receives = [(group.neighbour(-1), arriving)] if arriving.numel() else []
        if sends or receives:
            exchange = Request("exchange", group, request.purpose, sends=sends, receives=receives)
            ctx.pass_on(self, exchange).wait()
