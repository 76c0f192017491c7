"""A codec: how a frozen matrix is stored in four or eight bits a value.

Each row of the whole matrix is cut into blocks. A block has one scale, and each of its values is
the scale times one of a few levels. It is stored as the levels' numbers, the codes, and then the
scale:

    values [..., rows, columns]  <->  bytes [..., rows, blocks * (codes, scale)]

So the bytes are a matrix too, and a rank's part of them is a box. A rank whose columns begin or end
within a block holds all of that block.
"""

import math
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from lightron_core.boxes import Box


@dataclass(frozen=True)
class Codec:
    name: str
    levels: tuple[float, ...] = field(repr=False)
    """By code. Up to 16 take four bits, with the first of two codes in a byte's high half."""
    block: int = 64
    scale_dtype: str = "float32"

    def __str__(self) -> str:
        return f"{self.name} in blocks of {self.block}"

    @property
    def codes_per_byte(self) -> int:
        return 2 if len(self.levels) <= 16 else 1

    @property
    def block_bytes(self) -> int:
        return self.block // self.codes_per_byte + int(getattr(torch, self.scale_dtype).itemsize)

    def bytes_of(self, box: Box) -> Box:
        """The blocks that `box` has values in."""
        columns = box.slices[-1]
        return self._blocks(box, columns.start // self.block, math.ceil(columns.stop / self.block))

    def own_bytes_of(self, box: Box) -> Box:
        """The blocks that begin in `box`. Those of boxes that tile a matrix tile its bytes."""
        columns = box.slices[-1]
        return self._blocks(
            box, *(math.ceil(n / self.block) for n in (columns.start, columns.stop))
        )

    def widened(self, box: Box, shape: tuple[int, ...]) -> Box:
        """`box` with the rest of its first and its last block, in a matrix of `shape`."""
        columns = box.slices[-1]
        start = columns.start // self.block * self.block
        stop = min(math.ceil(columns.stop / self.block) * self.block, shape[-1])
        return Box((*box.offsets[:-1], start), (*box.sizes[:-1], stop - start))

    def narrowed(self, values: Tensor, box: Box) -> Tensor:
        """The columns of `box`, from the values of its blocks."""
        return values.narrow(-1, box.offsets[-1] % self.block, box.sizes[-1])

    def encode(self, values: Tensor, scales: Tensor | None = None) -> Tensor:
        """The nearest levels. Without `scales`, a block's largest magnitude gets the largest."""
        blocks = F.pad(values.float(), (0, -values.shape[-1] % self.block))
        blocks = blocks.unflatten(-1, (-1, self.block))
        if scales is None:
            scales = blocks.abs().amax(-1) / max(self.levels)
        scales = scales.unsqueeze(-1)
        levels, order = torch.tensor(self.levels, device=values.device).sort()
        scaled = blocks.mul_(scales.reciprocal()).nan_to_num_()  # a block of zeros has no scale
        nearest = torch.bucketize(scaled, (levels[:-1] + levels[1:]) / 2, out_int32=True)
        codes = order.to(torch.uint8).index_select(0, nearest.flatten()).view_as(nearest)
        if self.codes_per_byte == 2:
            codes = codes[..., ::2] << 4 | codes[..., 1::2]
        stored = scales.to(getattr(torch, self.scale_dtype)).contiguous().view(torch.uint8)
        return torch.cat([codes, stored], dim=-1).flatten(-2)

    def split(self, stored: Tensor) -> tuple[Tensor, Tensor]:
        """[..., blocks, bytes of codes], and the scales as [..., blocks, 1] in fp32."""
        blocks = stored.unflatten(-1, (stored.shape[-1] // self.block_bytes, self.block_bytes))
        codes, scales = blocks.tensor_split([self.block // self.codes_per_byte], dim=-1)
        scales = scales.clone(memory_format=torch.contiguous_format)
        return codes, scales.view(getattr(torch, self.scale_dtype)).float()

    def decode(self, stored: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        """Whole blocks. The products are in fp32, so every precision rounds the same values."""
        codes, scales = self.split(stored)
        if self.codes_per_byte == 2:
            codes = torch.stack([codes >> 4, codes & 15], dim=-1).flatten(-2)
        return (
            (torch.tensor(self.levels, device=stored.device)[codes.int()] * scales)
            .flatten(-2)
            .to(dtype)
        )

    def _blocks(self, box: Box, first: int, stop: int) -> Box:
        size = self.block_bytes
        return Box((*box.offsets[:-1], first * size), (*box.sizes[:-1], (stop - first) * size))
