"""Whole matrices for optimizers: each goes to one owner, and its result comes back."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from lightron_core.boxes import Box
from lightron_core.engine.context import Context
from lightron_core.engine.group import Group
from lightron_core.engine.ledger import Entry, Role
from lightron_core.torch_private import copy_all

_BATCH_ELEMENTS = 1 << 24


class _Exchange:
    """Tensors to send and tensors to fill, by rank. They all travel in one all-to-all."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self.sends: list[list[Tensor]] = [[] for _ in range(group.size)]
        self.receives: list[list[Tensor]] = [[] for _ in range(group.size)]

    def run(self, like: Tensor) -> None:
        own = self._group.index
        for source, target in zip(self.sends[own], self.receives[own], strict=True):
            target.copy_(source)
        self.sends[own], self.receives[own] = [], []
        if self._group.size == 1:
            return
        sources = [tensor.flatten() for tensors in self.sends for tensor in tensors]
        targets = [tensor for tensors in self.receives for tensor in tensors]
        sent = [sum(map(torch.numel, tensors)) for tensors in self.sends]
        taken = [sum(map(torch.numel, tensors)) for tensors in self.receives]
        outgoing = torch.cat([like.new_empty(0), *sources])
        incoming = like.new_empty(sum(taken))
        self._group.all_to_all(incoming, outgoing, taken, sent, "parameter").wait()
        pieces = incoming.split([target.numel() for target in targets])
        for target, values in zip(targets, pieces, strict=True):
            target.copy_(values.view(target.shape))


class _Matrix(NamedTuple):
    entry: Entry
    layer: int
    """Its index in this rank's box of a stack of matrices."""
    boxes: dict[int, Box]
    """The part of it that each of its holders has."""
    owner: int
    senders: list[int]
    """One holder of each part; the owner itself where it can be."""


def _cost(entry: Entry) -> int:
    rows, columns = entry.shape[-2:]
    return rows * columns * min(rows, columns)


class WholeMatrices:
    """Make it in `Optimizer.set_up`, alike on all ranks. An entry may be a stack of them."""

    def __init__(self, ctx: Context, entries: Sequence[Entry]) -> None:
        self._ctx, self._entries = ctx, entries
        apart = {axis.name for entry in entries for axis in entry.axes(Role.DIVERGED)}
        self._group = ctx.mesh.group(*(a for a in ctx.mesh.axes.values() if a.name not in apart))

    def map(self, function: Callable[[Tensor], Tensor], parts: Mapping[Entry, Tensor]) -> None:
        """Replace this rank's `parts` with theirs of `function([matrices, rows, columns])`.

        All ranks call it. It takes one all-to-all each way, however many matrices there are.
        """
        rank = self._group.index
        to_owners, to_holders = _Exchange(self._group), _Exchange(self._group)
        owned: dict[tuple[int, ...], list[Tensor]] = defaultdict(list)
        for matrix in (each for each in self._matrices if each.entry in parts):
            part = parts[matrix.entry]
            if part.ndim == 3:
                part = part[matrix.layer]
            if rank in matrix.senders:
                to_owners.sends[matrix.owner].append(part)
            to_holders.receives[matrix.owner].append(part)
            if matrix.owner == rank:
                whole = part.new_empty(matrix.entry.shape[-2:])
                owned[whole.shape].append(whole)
                for holder, box in matrix.boxes.items():
                    if holder in matrix.senders:
                        to_owners.receives[holder].append(whole[box.slices])
                    to_holders.sends[holder].append(whole[box.slices])
        # The device picks the backend, so a rank without parts must name the others' device.
        like = next(iter(parts.values()), torch.empty(0, device=self._ctx.state_device))
        to_owners.run(like)
        for (rows, columns), wholes in owned.items():
            size = max(1, _BATCH_ELEMENTS // (rows * columns))
            for start in range(0, len(wholes), size):
                batch = wholes[start : start + size]
                copy_all(batch, list(function(torch.stack(batch))))
        to_holders.run(like)

    @cached_property
    def _matrices(self) -> list[_Matrix]:
        """Those that this rank has a part of. Holders of the same ones choose the same owners."""
        loads: dict[tuple[int, ...], dict[int, int]] = {}
        matrices = []
        # Assign the most expensive matrices first, so that the cheap ones even out the loads.
        for entry, layer, boxes in sorted(self._holders(), key=lambda each: -_cost(each[0])):
            load = loads.setdefault(tuple(boxes), dict.fromkeys(boxes, 0))
            owner = min(load, key=load.__getitem__)
            load[owner] += _cost(entry)
            senders = {box: holder for holder, box in boxes.items()} | {boxes[owner]: owner}
            matrices.append(_Matrix(entry, layer, boxes, owner, list(senders.values())))
        return matrices

    def _holders(self) -> Iterator[tuple[Entry, int, dict[int, Box]]]:
        """For each matrix of this rank, every holder's part. The ranks first share their boxes."""
        # Each box as its offsets and its sizes. A single matrix counts as a stack of one.
        own = torch.zeros(len(self._entries), 2, 3, dtype=torch.long)
        for row, entry in zip(own, self._entries, strict=True):
            if entry.held and entry.box.numel:
                row[:] = torch.tensor([(0, *entry.box.offsets)[-3:], (1, *entry.box.sizes)[-3:]])
        table = own.new_empty(self._group.size, *own.shape)
        self._group.all_gather(table, own, "shape").wait()
        for number, entry in enumerate(self._entries):
            (first, *_), (count, *_) = own[number].tolist()
            offsets, sizes = table[:, number].unbind(1)
            for layer in range(count):
                within = first + layer - offsets[:, 0]
                holders = ((within >= 0) & (within < sizes[:, 0])).nonzero().flatten()
                boxes = {
                    rank: Box(tuple(offsets[rank, 1:].tolist()), tuple(sizes[rank, 1:].tolist()))
                    for rank in holders.tolist()
                }
                yield entry, layer, boxes
