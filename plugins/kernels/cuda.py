"""Matmuls that torch has only for CUDA."""

from collections.abc import Iterator

import torch
from torch import Tensor

from lightron_core.api.kernels import Kernel, KernelSet, Operation, generation, has_bf16, operations


class CudaMatmuls(KernelSet):
    """Sums of bf16 products in fp32 within cuBLAS, and one grouped matmul for all experts."""

    priority = -1

    def offers(self) -> Iterator[tuple[Operation, Kernel]]:
        cublas = Kernel("cuBLAS", lambda _: _add_in_the_kernel, is_assumed=True)
        yield operations.accumulation, cublas
        yield operations.grouped_experts, Kernel("grouped matmul", _load_grouped, is_assumed=True)


def _load_grouped(device: torch.device) -> bool | None:
    """On other cards torch runs a loop that waits for the device in every call."""
    return (has_bf16(device) and generation(device) in (9, 10)) or None


def _add_in_the_kernel(total: Tensor, left: Tensor, right: Tensor, scale: float) -> Tensor:
    return torch.addmm(total, left, right, out_dtype=total.dtype, alpha=scale, out=total)
