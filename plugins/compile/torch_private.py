"""All that this plugin uses of torch's private names, each with its reason."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey, _SetExcludeDispatchKeyGuard
from torch._library.effects import EffectType
from torch.utils._pytree import tree_leaves


@contextmanager
def with_autograd() -> Iterator[None]:
    """Operators run below autograd, which this turns on again."""
    with (
        _SetExcludeDispatchKeyGuard(DispatchKey.AutogradFunctionality, False),
        _SetExcludeDispatchKeyGuard(DispatchKey.ADInplaceOrView, False),
    ):
        yield


def keep_in_order(operator: Any) -> None:
    """So that no compiler moves, merges or drops its calls."""
    operator.register_effect(EffectType.ORDERED)


def tensors_in(values: Any) -> list[Tensor]:
    """Found as Dynamo finds a graph's inputs."""
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


@cache
def as_inductor_pass(change: Callable[[torch.fx.Graph], None]) -> Any:
    """Inductor caches a graph only if its custom pass is of this class."""
    from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files

    class Pass(CustomGraphPass):
        def __call__(self, graph: torch.fx.Graph) -> None:
            change(graph)

        def uuid(self) -> bytes:
            return get_hash_for_files((inspect.getfile(change),))

    return Pass()
