"""All that the families use of torch's private names, each with its reason."""

from typing import Any

from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

DispatchMode = TorchDispatchMode
"""It sees each operator by which transformers fills a weight, whatever function called that."""


def writes_in_place(operator: Any) -> bool:
    return bool(operator._schema.is_mutable)


def is_saved(module: nn.Module, buffer: str) -> bool:
    """As `state_dict` would say, which copies the names of all modules below."""
    return buffer not in module._non_persistent_buffers_set


def share_children(module: nn.Module, other: nn.Module) -> None:
    """As their grandparent, `module` would put a word before transformers' names."""
    module._modules = other._modules
    module._parameters, module._buffers = other._parameters, other._buffers
