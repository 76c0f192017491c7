"""Matrix products on a CPU. On AMD's with AVX-512, oneDNN is faster than torch's default, MKL."""

from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightron_core.api.kernels import Kernel, KernelSet, Operation, operations
from lightron_plugins.kernels.torch_private import onednn_linear

# oneDNN keeps 1 MiB of code for each shape that it meets, so it gets only round numbers of tokens.
_TOKENS = 512
_FEW_TOKENS = 8
_NARROWEST = 128
_WORDS = 1024  # in a block of the head
_OUTPUTS = 96, 32  # in a block of a matrix that meets few tokens
_IN_BLOCKS, _TRANSPOSED = 12, 48  # on Intel's CPUs, each is the fastest up to so many tokens


class CpuMatmuls(KernelSet):
    """Products in blocks that stay in the cache, oneDNN's on AMD CPUs, and MKL's on Intel's."""

    priority = -1

    def offers(self) -> Iterator[tuple[Operation, Kernel]]:
        kernel = partial(Kernel, serves_cpu=True, needs_compiler=False)
        any_dtype = torch.bfloat16, torch.float32, torch.float64
        yield operations.logits, kernel("blocks", _load_blocks, dtypes=any_dtype)
        yield operations.thin_product, kernel("oneDNN", _load_thin_onednn, dtypes=(torch.float32,))
        yield operations.thin_product, kernel("MKL", _load_thin_mkl, dtypes=(torch.float32,))
        yield operations.thin_product, kernel("blocks", _load_thin, dtypes=(torch.float32,))
        yield operations.products, kernel("oneDNN", _load_onednn, dtypes=(torch.float32,))


def _load_blocks(device: torch.device) -> Any:
    return _in_blocks if device.type == "cpu" else None


def _in_blocks(logits: Tensor, x: Tensor, matrix: Tensor) -> Tensor:
    for out, block in zip(logits.split(_WORDS, 1), matrix.split(_WORDS), strict=True):
        torch.mm(x, block.T, out=out)
    return logits


def _load_thin(device: torch.device) -> Any:
    return _thin_in_blocks if device.type == "cpu" else None


def _thin_in_blocks(x: Tensor, weight: Tensor) -> Tensor:
    """Each thread takes whole blocks of the matrix, and multiplies one while it is in the cache."""
    outputs, inputs = weight.shape
    large, small = _OUTPUTS  # large blocks are faster, if the threads can share them evenly
    size = small if outputs % (large * torch.get_num_threads()) else large
    count, rest = divmod(outputs, size)
    if rest or not (count and x.numel() and weight.is_contiguous()):
        return F.linear(x, weight)
    blocks = weight.as_strided((count, inputs, size), (inputs * size, 1, inputs))
    products = torch.bmm(x.reshape(1, -1, inputs).expand(count, -1, -1), blocks)
    return products.transpose(0, 1).reshape(*x.shape[:-1], outputs)


def _load_thin_mkl(device: torch.device) -> Any:
    return _thin_by_mkl if device.type == "cpu" and _is_made_by(b"GenuineIntel") else None


def _thin_by_mkl(x: Tensor, weight: Tensor) -> Tensor:
    """With the matrix as the left factor, MKL takes half the time."""
    tokens = x.shape[:-1].numel()
    if tokens <= _IN_BLOCKS:
        return _thin_in_blocks(x, weight)
    if tokens > _TRANSPOSED:
        return F.linear(x, weight)
    product, outputs = torch.mm(weight, x.reshape(tokens, -1).T), weight.shape[0]
    transposed = product.as_strided((1, tokens, outputs), (1, 1, tokens))  # in 2D it copies slowly
    return transposed.contiguous().view(*x.shape[:-1], outputs)


def _load_thin_onednn(device: torch.device) -> Any:
    return _thin_by_onednn if device.type == "cpu" and suits_this_cpu() else None


def _thin_by_onednn(x: Tensor, weight: Tensor) -> Tensor:
    tokens = x.shape[:-1].numel()
    is_round = tokens in (1, 2, 4) or (tokens and tokens % _FEW_TOKENS == 0)
    if not (is_round and weight.is_contiguous() and weight.numel()):
        return _thin_in_blocks(x, weight)
    return onednn_linear(x, weight, None, "none", [], "")


def _load_onednn(device: torch.device) -> Any:
    return matmul_for if device.type == "cpu" and suits_this_cpu() else None


@cache
def suits_this_cpu() -> bool:
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return onednn_linear is not None and has_avx512 and _is_made_by(b"AuthenticAMD")


def _is_made_by(vendor: bytes) -> bool:
    description = Path("/proc/cpuinfo")
    return description.exists() and vendor in description.read_bytes()


def matmul_for(x: Tensor, weight: Tensor) -> Any:
    tokens = x.shape[:-1].numel()
    is_faster = tokens > 0 and tokens % _TOKENS == 0 and min(weight.shape) >= _NARROWEST
    return matmul if is_faster else torch.matmul


def matmul(left: Tensor, right: Tensor) -> Tensor:
    if not right.T.is_contiguous():
        right = right.contiguous()  # on a matrix with gaps, oneDNN is a thousand times slower
    product = onednn_linear(left, right.T, None, "none", [], "")
    return product.detach()  # autograd would not let a caller change a view in place
