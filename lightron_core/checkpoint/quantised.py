"""The quantised forms in which models are published, read by boxes into ordinary weights."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lightron_core.boxes import Box
from lightron_core.errors import LightronError

Shape = tuple[int, ...]
ReadStored = Callable[[str, tuple[slice, ...]], Tensor]
_FP4 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # E2M1's magnitudes; the fourth bit is the sign
_MX_BLOCK = 32


@dataclass(frozen=True)
class Fp8:
    """Values in 8 bits, times one scale for the tensor, for each row or for each block."""

    shape: Shape
    parts: tuple[str, ...]
    """The values, the scales, and any scale of activations, which training does not use."""
    scales: Shape
    block: Shape

    def read(self, stored: ReadStored, box: Box) -> Tensor:
        scales = stored(self.parts[1], ()).float().view(self.scales)
        for dim, (part, size) in enumerate(zip(box.slices, self.block, strict=True)):
            if scales.shape[dim] > 1:
                scales = scales.index_select(dim, torch.arange(part.start, part.stop) // size)
        return stored(self.parts[0], box.slices).float() * scales


@dataclass(frozen=True)
class Mxfp4:
    """[experts, inputs, outputs], stored by output: 32 four-bit inputs share a power of 2."""

    shape: Shape
    parts: tuple[str, ...]

    def read(self, stored: ReadStored, box: Box) -> Tensor:
        experts, inputs, outputs = box.slices
        blocks = slice(inputs.start // _MX_BLOCK, math.ceil(inputs.stop / _MX_BLOCK))
        packed, exponents = (stored(part, (experts, outputs, blocks)) for part in self.parts)
        codes = torch.stack([packed & 15, packed >> 4], dim=-1).flatten(-2)
        values = torch.tensor([*_FP4, *(-value for value in _FP4)])[codes.int()]
        values = (values * torch.exp2(exponents.float() - 127).unsqueeze(-1)).flatten(-2)
        return values.narrow(-1, inputs.start % _MX_BLOCK, box.sizes[1]).mT


Quantised = Fp8 | Mxfp4


def find_quantised(
    shapes: Mapping[str, Shape], kinds: Mapping[str, str], block: Sequence[int] | None
) -> dict[str, Quantised]:
    found: dict[str, Quantised] = {}
    for key, shape in shapes.items():
        stem = key.removesuffix("_blocks")
        if kinds[key] == "U8" and len(shape) == 4 and f"{stem}_scales" in shapes:
            whole = shape[0], shape[2] * _MX_BLOCK, shape[1]
            found[stem] = Mxfp4(whole, (key, f"{stem}_scales"))
        scales = [name for name in (f"{key}_scale_inv", f"{key}_scale") if name in shapes]
        if kinds[key].startswith("F8") and scales:
            module = key.removesuffix("weight")
            unused = [
                n for n in (f"{module}input_scale", f"{module}activation_scale") if n in shapes
            ]
            grid = (*shapes[scales[0]], *[1] * len(shape))[: len(shape)]
            sizes = _block_sizes(key, shape, grid, block or (128, 128))
            found[key] = Fp8(shape, (key, scales[0], *unused), grid, sizes)
    return found


def _block_sizes(key: str, shape: Shape, grid: Shape, block: Sequence[int]) -> Shape:
    sizes = []
    for size, count, usual in zip(
        shape, grid, [*[1] * len(shape), *block][-len(shape) :], strict=True
    ):
        fitting = [each for each in (usual, size, 1) if math.ceil(size / each) == count]
        if not fitting:
            raise LightronError(f"model.name: {key} is {list(shape)}, but has {list(grid)} scales.")
        sizes.append(fitting[0])
    return tuple(sizes)
