"""From an entry's bytes to its box's values, with as little memory as is sensible."""

import ctypes
import platform

import torch
from torch import Tensor

from lightron_core.api.parallel import Entry, has_values
from lightron_plugins.quantize.kernels import DEQUANTISE
from lightron_plugins.quantize.torch_private import without_function_modes

_TRIM_EVERY = 64  # matrices, or about nine layers. Pages that are used again are faulted in again


class Dequantiser:
    def __init__(self) -> None:
        self.kept: dict[tuple[Entry, torch.dtype], Tensor] | None = None
        """If it is a dict, each single matrix is dequantised only once."""
        self._count = 0
        self._libc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None

    def values(self, entry: Entry, stored: Tensor, dtype: torch.dtype) -> Tensor:
        """`stored` is the entry's parameter as its module sees it, or some of its experts."""
        if self.kept is None or stored.ndim > 2:
            return self._decode(entry, stored, dtype)
        if (entry, dtype) not in self.kept:
            self.kept[entry, dtype] = self._decode(entry, stored, dtype)
        return self.kept[entry, dtype]

    def _decode(self, entry: Entry, stored: Tensor, dtype: torch.dtype) -> Tensor:
        assert entry.codec
        if stored.is_cpu and has_values(stored):
            self._trim_heap_at_times()
        stored = stored.detach().to(torch.uint8)  # torch 2.11's FSDP2 gathers bytes as floats
        with without_function_modes():
            blocks = DEQUANTISE.on(stored.new_empty(0, dtype=dtype))(entry.codec, stored, dtype)
        return entry.codec.narrowed(blocks, entry.box).contiguous()

    def _trim_heap_at_times(self) -> None:
        """glibc often cannot use a freed aligned block again, so each layer leaves holes.

        Beside a quantised model they would take as much memory as its weights.
        """
        self._count += 1
        if self._libc and self._count % _TRIM_EVERY == 0:
            self._libc.malloc_trim(0)
