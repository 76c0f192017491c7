"""Sums, phases and softmaxes are never computed in less than fp32."""

import torch


def at_least_fp32(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)
