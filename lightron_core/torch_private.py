"""All that the core uses of torch's private names, each with its reason.

A release of torch may change any of them. tests/core/test_torch_private.py then fails.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._subclasses.fake_tensor import is_fake

# Public SDPA does not return the log-sum-exp, by which blocks of keys are merged.
cpu_attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
cpu_attention_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward

# One kernel launch for a list of tensors, in place of one for each.
multiply_all, copy_all = torch._foreach_mul_, torch._foreach_copy_

# DCP's index is a pickle that names these, and we allow no name that it does not need.
NAMES_IN_DCP_INDEX = (
    "torch.serialization._get_layout",
    "torch.distributed.checkpoint.filesystem._StorageInfo",
    "torch.distributed.checkpoint.metadata._MEM_FORMAT_ENCODING",
)


def has_gradient_hooks(weight: Tensor) -> bool:
    """Writing `weight.grad` directly would pass them by."""
    return bool(weight._backward_hooks or weight._post_accumulate_grad_hooks)


def count_forward_hooks(module: nn.Module) -> tuple[int, int]:
    """Those before and after `forward`. They show that a plugin has changed the module."""
    return len(module._forward_pre_hooks), len(module._forward_hooks)


def forward_hooks(module: nn.Module) -> Iterator[Any]:
    """Whoever may read the module's result."""
    return iter(module._forward_hooks.values())


def default_store() -> dist.Store:
    """The store of a process group that the user's program has made."""
    return dist.distributed_c10d._get_default_store()


def start_silent_group(rank: int, ranks: int) -> None:
    """A process group whose backend sends nothing, so that one process can be any rank."""
    import torch.testing._internal.distributed.fake_pg as fake

    dist.init_process_group("fake", store=fake.FakeStore(), rank=rank, world_size=ranks)


def allowing_graphs(count: int) -> AbstractContextManager[Any]:
    """Raises Dynamo's limit of graphs for a function, without changing the user's own setting."""
    return torch._dynamo.config.patch(recompile_limit=count)


def is_compiler_off() -> bool:
    """Then a compiled function runs as plain Python by the user's wish, and needs no warning."""
    return torch._dynamo.config.disable or torch._dynamo.eval_frame._stance.stance != "default"


def may_vary(x: Tensor, dims: list[int]) -> None:
    """Lets the first graph take any size along `dims`, so that no second one is compiled."""
    torch._dynamo.maybe_mark_dynamic(x, dims)


COMPILER_MODULE = "torch._dynamo"
"""torch imports it at the first optimizer step or checkpoint, which takes a rank a second."""


def has_values(x: Tensor) -> bool:
    """False for a meta or fake tensor. Code that reads values on the host must then do without."""
    return not x.is_meta and (type(x) is Tensor or not is_fake(x))
