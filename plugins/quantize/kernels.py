"""Dequantising, as an operation of the kernel table: (codec, bytes, dtype) to whole blocks."""

from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from lightron_core.api.kernels import Kernel, Operation, fused
from lightron_core.api.parallel import Codec
from lightron_plugins.quantize.formats import INT8, NF4

_BLOCKS_AT_ONCE = 16384  # their values stay in a CPU's cache until they are scaled


def _shape_of_values(codec: Codec, stored: Tensor) -> tuple[int, ...]:
    return *stored.shape[:-1], stored.shape[-1] // codec.block_bytes * codec.block


@cache
def _values_of_two_bytes(codec: Codec) -> Tensor:
    """For each 16 bits of codes, their two or four levels as one wide number."""
    one_scale = torch.ones(1).view(torch.uint8).expand(1 << 16, -1)
    pairs = torch.arange(1 << 16).to(torch.uint16).view(torch.uint8).view(-1, 2)
    levels = (*codec.levels, *[0.0] * (256 // codec.codes_per_byte**4 - len(codec.levels)))
    tiny = Codec(codec.name, levels, block=2 * codec.codes_per_byte)
    values = tiny.decode(torch.cat([pairs, one_scale], dim=1))
    return values.view(torch.complex128 if codec.codes_per_byte == 2 else torch.complex64).flatten()


def _by_table(codec: Codec, stored: Tensor, dtype: torch.dtype) -> Tensor:
    """A CPU's time goes into the lookups, so each one fetches several values."""
    if codec.block % (2 * codec.codes_per_byte):
        return codec.decode(stored, dtype)
    table = _values_of_two_bytes(codec)
    values = stored.new_empty(_shape_of_values(codec, stored), dtype=dtype)
    codes, scales = codec.split(stored.reshape(-1, codec.block_bytes))
    parts = (x.split(_BLOCKS_AT_ONCE) for x in (values.view(-1, codec.block), codes, scales))
    for out, own_codes, own_scales in zip(*parts, strict=True) if values.numel() else ():
        index = own_codes[:, 0].contiguous().view(torch.uint16).long()
        levels = table.expand(len(index), -1).gather(1, index).view(torch.float32)
        torch.mul(levels, own_scales[:, 0], out=out)
    return values


def _load_tables(device: torch.device) -> Any:
    return _by_table if device.type == "cpu" else None


@cache
def _levels_on(codec: Codec, device: torch.device) -> Tensor:
    return torch.tensor(codec.levels, device=device).unsqueeze(0)


def _look_up(codes: Tensor, scales: Tensor, levels: Tensor, dtype: torch.dtype) -> Tensor:
    if levels.shape[1] <= 16:
        codes = torch.stack([codes >> 4, codes & 15], dim=-1).flatten(-2)
    return (levels[0][codes.int()] * scales).to(dtype)


def _in_one_pass(look_up: Any, codec: Codec, stored: Tensor, dtype: torch.dtype) -> Tensor:
    codes, scales = codec.split(stored.reshape(-1, codec.block_bytes))
    values = look_up(codes[:, 0], scales[:, 0], _levels_on(codec, stored.device), dtype)
    return values.view(_shape_of_values(codec, stored))


def _load_inductor(device: torch.device) -> Any:
    return partial(_in_one_pass, fused(_look_up))


def _load_bitsandbytes(device: torch.device) -> Any:
    from bitsandbytes.functional import QuantState, dequantize_4bit

    otherwise = _by_table if device.type == "cpu" else _load_inductor(device)

    def decode(codec: Codec, stored: Tensor, dtype: torch.dtype) -> Tensor:
        if codec != NF4 or not stored.numel():
            return otherwise(codec, stored, dtype)
        codes, scales = codec.split(stored)
        shape = torch.Size(_shape_of_values(codec, stored))
        state = QuantState(scales.flatten(), shape, None, codec.block, "nf4", dtype)
        return dequantize_4bit(codes.reshape(-1, 1), state)

    return decode


def _exercise(decode: Any, random: Any) -> list[Tensor]:
    values = random(3, 5, 150)
    codecs = NF4, INT8, replace(NF4, block=6)
    return [decode(codec, codec.encode(values), values.dtype) for codec in codecs]


_for_cpus = partial(Kernel, serves_cpu=True, needs_compiler=False)
DEQUANTISE = Operation(
    "dequantising",
    Codec.decode,
    [
        _for_cpus("bitsandbytes", _load_bitsandbytes, dtypes=(torch.float32,)),
        _for_cpus("tables", _load_tables, dtypes=(torch.bfloat16, torch.float32, torch.float64)),
        Kernel("bitsandbytes", _load_bitsandbytes),
        Kernel("Inductor", _load_inductor, dtypes=(torch.bfloat16, torch.float32)),
    ],
    _exercise,
    tolerance=2**-8,  # bf16's rounding
    shapes_only=lambda codec, x, dtype: x.new_empty(_shape_of_values(codec, x), dtype=dtype),
)
