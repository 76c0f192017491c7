"""RoPE as one complex multiplication: to turn the pair (a, b) is to take (a + ib)(cos + i sin).

Once it is installed, every run tries it before the bundled kernels, and takes it if it agrees with
the plain form. `kernels: [complex-rope]` takes no other set, and `kernels: []` none at all. It
shows how a kernel is offered, and makes no claim to be faster.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from lightron_core.api.kernels import Kernel, KernelSet, Operation, operations


def rotate(x: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    """`x` is [rows, length, heads, d], and `cos` and `sin` are [rows, length, 1, d / 2].

    Backward is the same call with a `direction` of -1, so it needs no autograd.
    """
    real = torch.promote_types(x.dtype, torch.float32)  # torch has no complex bf16
    # Channel i pairs with i + d / 2, not with its neighbour, so view_as_complex would be wrong.
    pairs = torch.complex(*x.to(real).chunk(2, dim=-1))
    turned = pairs * torch.complex(cos.to(real), direction * sin.to(real))
    return torch.cat([turned.real, turned.imag], dim=-1).to(x.dtype)


class ComplexRope(KernelSet):
    """RoPE by complex multiplication."""

    api_version = 1

    def offers(self) -> Iterator[tuple[Operation, Kernel]]:
        kernel = Kernel(
            "complex-rope",
            load=lambda device: rotate,
            dtypes=(torch.bfloat16, torch.float32, torch.float64),
            serves_cpu=True,
            needs_compiler=False,  # or else a CPU would take it only under `compile`
        )
        yield operations.rotation, kernel
