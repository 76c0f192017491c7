"""The operators by which a graph holds the calls that the core has marked as `opaque`.

One operator runs such a function eagerly, with an autograd graph of its own, and a second runs that
graph backward. A third runs a function that has no result.

An operator takes only tensors and constants. A module, batch or group reaches it on a *carrier*: a
tensor of one element, whose storage refers to the object. Since carriers are inputs of the graph,
layers of one kind share a graph.
"""

import functools
import importlib
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from lightron_core.api.kernels import carrying
from lightron_plugins.compile.torch_private import keep_in_order, with_autograd


def call_whole(name: str, untraced: Any, like: Any, arguments: tuple[Any, ...]) -> Any:
    """While a graph is traced: put a call into it, or else break the graph."""
    kinds, tensors = [], []
    for argument in arguments:
        if isinstance(argument, Tensor):
            is_tracked = torch.is_grad_enabled() and argument.requires_grad
            kinds.append("tracked" if is_tracked else "tensor")
            tensors.append(argument)
        elif isinstance(argument, int):
            kinds.append(str(int(argument)))
        elif hasattr(argument, "carrier"):
            kinds.append("carrier")
            tensors.append(argument.carrier)
        else:
            return untraced(*arguments)
    if (result := like(*arguments)) is None:
        return untraced(*arguments)
    return _forward(name, " ".join(kinds), tensors, result.shape, result.dtype, None)[0]


def _blank_carrier() -> Tensor:
    return torch.empty(1, dtype=torch.uint8, device="cpu")


def _payload(carrier: Tensor) -> Any:
    return vars(carrier.untyped_storage())["payload"]


@functools.cache
def _find(name: str) -> Any:
    module, _, path = name.partition(":")
    return functools.reduce(getattr, path.split("."), importlib.import_module(module))


@dataclass
class _Gradients:
    """Those of a call's inputs, once its graph has run backward."""

    values: dict[int, Tensor] = field(default_factory=dict)
    are_awaited: bool = False


class _Enter(torch.autograd.Function):
    """Begins a call's own graph. Unlike a leaf, it does not keep the input alive."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, x: Tensor, gradients: _Gradients, number: int) -> Tensor:
        ctx.gradients, ctx.number = gradients, number
        return x.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, ...]:
        if not ctx.gradients.are_awaited:
            raise RuntimeError(
                "a loss was made from a tensor within attention, a recurrence or the experts, "
                "which a compiled layer cannot differentiate. Take it from their inputs or results"
            )
        ctx.gradients.values[ctx.number] = gradient
        return None, None, None, None


def _unshared(tensor: Tensor, others: Sequence[Tensor]) -> Tensor:
    """An operator's result must be contiguous, and no view of its inputs or other results."""
    is_shared = any(tensor.untyped_storage() is other.untyped_storage() for other in others)
    if is_shared or tensor.storage_offset():
        return tensor.detach().clone(memory_format=torch.contiguous_format)
    return tensor.detach().contiguous()


@torch.library.custom_op("lightron::opaque", mutates_args=())
def _forward(
    name: str,
    kinds: str,
    tensors: Sequence[Tensor],
    shape: Sequence[int],
    dtype: torch.dtype,
    after: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """The result, and a carrier with its autograd graph. `kinds` has a word for each argument."""
    gradients = _Gradients()
    numbered = enumerate(tensors)
    arguments: list[Any] = []
    with with_autograd(), torch.set_grad_enabled("tracked" in kinds):
        anchor = torch.empty(0, requires_grad=True)
        for kind in kinds.split():
            if kind.isdigit():
                arguments.append(int(kind))
                continue
            number, tensor = next(numbered)
            if kind == "carrier":
                arguments.append(_payload(tensor)())
            elif kind == "tracked":
                arguments.append(_Enter.apply(anchor, tensor.detach(), gradients, number))
            else:
                arguments.append(tensor.detach())
        result = _find(name)(*arguments)
        root = get_gradient_edge(result) if result.requires_grad else None
    return _unshared(result, tensors), carrying((root, gradients))


@torch.library.custom_op("lightron::opaque_backward", mutates_args=())
def _backward(
    gradient: Tensor,
    graph: Tensor,
    numbers: Sequence[int],
    likes: Sequence[Tensor],
    after: Tensor | None,
) -> list[Tensor]:
    """The gradients of the tensors `numbers`, and a carrier. Parameters get theirs on the way."""
    root: GradientEdge | None
    root, gradients = _payload(graph)
    gradients.are_awaited = True
    if root is not None:
        with with_autograd():
            torch.autograd.backward([root], [gradient])
    gradients.are_awaited = False
    results: list[Tensor] = []
    for number, like in zip(numbers, likes, strict=True):
        found = gradients.values.pop(number, None)
        found = torch.zeros_like(like) if found is None else found
        results.append(_unshared(found, [gradient, *results]))
    return [*results, carrying(None)]


def _with_kinds(kinds: str, tensors: Sequence[Tensor]) -> list[tuple[str, Tensor]]:
    return list(zip((kind for kind in kinds.split() if not kind.isdigit()), tensors, strict=True))


@_forward.register_fake
def _forward_shapes(*arguments: Any) -> tuple[Tensor, Tensor]:
    _, kinds, tensors, shape, dtype, _ = arguments
    first = next(x for kind, x in _with_kinds(kinds, tensors) if kind != "carrier")
    return first.new_empty(shape, dtype=dtype), _blank_carrier()


@_backward.register_fake
def _backward_shapes(*arguments: Any) -> list[Tensor]:
    _, _, _, likes, _ = arguments
    return [*(like.new_empty(like.shape) for like in likes), _blank_carrier()]


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    _, kinds, tensors, *_ = inputs
    ctx.save_for_backward(output[1])
    ctx.count = len(tensors)
    ctx.forms = {
        n: (x.shape, x.dtype)
        for n, (kind, x) in enumerate(_with_kinds(kinds, tensors))
        if kind == "tracked"
    }


def _differentiate(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Any, ...]:
    likes = [gradient.new_empty(shape, dtype=dtype) for shape, dtype in ctx.forms.values()]
    *results, _ = _backward(gradient, ctx.saved_tensors[0], list(ctx.forms), likes, None)
    found = dict(zip(ctx.forms, results, strict=True))
    return None, None, [found.get(number) for number in range(ctx.count)], None, None, None


@torch.library.custom_op("lightron::side_effect", mutates_args=())
def _side_effect(action: Tensor, tensors: Sequence[Tensor], after: Tensor | None) -> Tensor:
    _payload(action)(*tensors)
    return _blank_carrier()


def run_side_effect(action: Tensor, *tensors: Tensor) -> None:
    """Call the function that `action` carries. Without a result, it is much cheaper."""
    _side_effect(action, tensors, None)


_side_effect.register_fake(lambda *_: _blank_carrier())
_forward.register_autograd(_differentiate, setup_context=_keep)
# Ranks must communicate in one order, so no compiler may move, merge or drop these calls.
for _operator in (_forward, _backward, _side_effect):
    keep_in_order(_operator)


def chain_calls(graph: torch.fx.Graph) -> None:
    """Give each call the last result of the one before as `after`. Inductor's scheduler follows
    only such edges, and would otherwise swap two sums on one rank and not on another.
    """
    names = "opaque", "opaque_backward", "side_effect"
    ours = [getattr(torch.ops.lightron, name).default for name in names]
    previous = None
    for node in list(graph.nodes):
        is_effect = node.target is torch.ops.higher_order.with_effects
        if (node.args[1] if is_effect else node.target) not in ours:
            continue
        while previous is not None and not isinstance(results := previous.meta["val"], Tensor):
            with graph.inserting_before(node):
                previous = graph.call_function(operator.getitem, (previous, len(results) - 1))
            previous.meta["val"] = results[-1]
        node.args = *node.args[:-1], previous
        previous = node
