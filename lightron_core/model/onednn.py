"""Matrix products by oneDNN, for AMD CPUs with AVX-512, where torch's default (MKL) is slower."""

from functools import cache
from pathlib import Path

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

# oneDNN keeps 1 MiB of code for each shape that it meets, so it gets only round numbers of tokens.
_TOKENS = 512
_NARROWEST = 128


@cache
def suits_this_cpu() -> bool:
    description = Path("/proc/cpuinfo")
    return (
        hasattr(torch.ops.mkldnn, "_linear_pointwise")
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and description.exists()
        and b"AuthenticAMD" in description.read_bytes()
    )


def is_faster(x: Tensor, weight: Tensor) -> bool:
    """For the three products of a linear layer with this input and weight."""
    if not x.is_cpu or x.dtype != torch.float32 or min(weight.shape) < _NARROWEST:
        return False
    tokens = x.shape[:-1].numel()
    return tokens > 0 and tokens % _TOKENS == 0 and suits_this_cpu() and not is_fake(x)


def matmul(left: Tensor, right: Tensor) -> Tensor:
    if not right.T.is_contiguous():
        right = right.contiguous()  # on a matrix with gaps, oneDNN is a thousand times slower
    product = torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")
    return product.detach()  # autograd would not let a caller change a view in place
