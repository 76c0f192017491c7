"""Puts the ranks' pieces on disk, through as few ranks a machine as `checkpoint.writers` allows."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lightron_core.checkpoint.storage import Piece, Pieces, write_pieces


class Writers:
    def __init__(self, group: Any, nodes: list[str], limit: int | None) -> None:
        """`nodes` has each rank's machine."""
        self._group, self._rank = group, dist.get_rank()
        self._writer_of: list[int] = []
        seen: dict[str, list[int]] = {}
        for rank, node in enumerate(nodes):
            local = seen.setdefault(node, [])
            local.append(rank)
            self._writer_of.append(local[(len(local) - 1) % (limit or len(nodes))])
        self._last = torch.empty(0)

    def write(self, folder: Path, own: dict[Piece, Tensor], on_piece: Callable[[], None]) -> None:
        """A rank that may not write sends its pieces to its writer, who holds one at a time."""
        pieces: Pieces = {}
        sends = []
        writer = self._writer_of[self._rank]
        if writer == self._rank:
            pieces = {piece: partial(Tensor.contiguous, tensor) for piece, tensor in own.items()}
            senders = [r for r, to in enumerate(self._writer_of) if to == writer and r != writer]
            for rank in senders:
                listing: list[Any] = [None]
                dist.recv_object_list(listing, rank, self._group)
                pieces |= {
                    p: partial(self._receive, p, rank, tag) for tag, p in enumerate(listing[0], 1)
                }
        else:
            dist.send_object_list([list(own)], writer, self._group)
            for tag, tensor in enumerate(own.values(), 1):
                sends.append(dist.isend(tensor.contiguous(), writer, self._group, tag))
        write_pieces(folder, pieces, self._group, on_piece)
        for send in filter(None, sends):
            send.wait()
        self._last = torch.empty(0)

    def _receive(self, piece: Piece, rank: int, tag: int) -> Tensor:
        self._last.untyped_storage().resize_(0)  # it is on disk, but DCP keeps a reference
        self._last = torch.empty(piece.box.sizes, dtype=piece.dtype)
        dist.recv(self._last, rank, self._group, tag)
        return self._last
