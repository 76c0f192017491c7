"""What a GPU can do."""

from functools import cache

import torch

_GPUS = ("cuda", "meta")


@cache
def generation(device: torch.device) -> int:
    """The major compute capability. Tensors without values are taken to be on an H100."""
    is_real = device.type == "cuda" and torch.cuda.is_available()
    return torch.cuda.get_device_capability(device)[0] if is_real else 9


def has_bf16(device: torch.device) -> bool:
    """Whether it is a GPU with bf16 matmuls and flash attention: Ampere or newer."""
    return device.type in _GPUS and generation(device) >= 8
