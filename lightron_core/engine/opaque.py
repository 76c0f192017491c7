"""Calls that torch.compile keeps whole, as one operator of its graph.

Attention depends on each batch's documents, routing on its counts, and communication on hooks that
cannot be traced. So the graph gets an operator that runs such a function eagerly, with an autograd
graph of its own, and a second operator that runs that graph backward.

An operator takes only tensors and constants. A module, batch or group reaches it on a *carrier*: a
tensor of one element, whose storage refers to the object. Since carriers are inputs of the graph,
layers of one kind share a graph.
"""

import functools
import importlib
import operator
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch._C import DispatchKey, _SetExcludeDispatchKeyGuard
from torch._library.effects import EffectType
from torch.autograd.graph import GradientEdge, get_gradient_edge

Function = TypeVar("Function", bound=Callable[..., Any])


def give_carrier(owner: object) -> None:
    """Let `owner` be an argument of opaque calls."""
    vars(owner).setdefault("_carrier", _carrying(weakref.ref(owner)))


def opaque(like: Callable[..., Tensor | None]) -> Callable[[Function], Function]:
    """Marks a function of tensors, ints and objects with carriers, which returns one tensor.

    `like` gets the same arguments, and returns a tensor of the result's shape and dtype. If it
    cannot, or an object has no carrier, the call breaks the graph instead.
    """

    def decorate(function: Any) -> Any:
        name = f"{function.__module__}:{function.__qualname__}"
        untraced = torch.compiler.disable(function)

        @functools.wraps(function)
        def call(*arguments: Any) -> Any:
            if not torch.compiler.is_compiling():
                return function(*arguments)
            kinds, tensors = [], []
            for argument in arguments:
                if isinstance(argument, Tensor):
                    is_tracked = torch.is_grad_enabled() and argument.requires_grad
                    kinds.append("tracked" if is_tracked else "tensor")
                    tensors.append(argument)
                elif isinstance(argument, int):
                    kinds.append(str(int(argument)))
                elif hasattr(argument, "_carrier"):
                    kinds.append("carrier")
                    tensors.append(argument._carrier)
                else:
                    return untraced(*arguments)
            if (result := like(*arguments)) is None:
                return untraced(*arguments)
            return _forward(name, " ".join(kinds), tensors, result.shape, result.dtype, None)[0]

        return call

    return cast(Callable[[Function], Function], decorate)


def _blank_carrier() -> Tensor:
    return torch.empty(1, dtype=torch.uint8, device="cpu")


def _carrying(payload: object) -> Tensor:
    carrier = _blank_carrier()
    vars(carrier.untyped_storage())["payload"] = payload
    return carrier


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


class _WithAutograd:
    """Operators run below autograd, which this turns on again."""

    def __enter__(self) -> None:
        keys = DispatchKey.AutogradFunctionality, DispatchKey.ADInplaceOrView
        self._guards = [_SetExcludeDispatchKeyGuard(key, False) for key in keys]
        for guard in self._guards:
            guard.__enter__()

    def __exit__(self, *error: Any) -> None:
        for guard in reversed(self._guards):
            guard.__exit__(*error)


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
    with _WithAutograd(), torch.set_grad_enabled("tracked" in kinds):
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
    return _unshared(result, tensors), _carrying((root, gradients))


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
        with _WithAutograd():
            torch.autograd.backward([root], [gradient])
    gradients.are_awaited = False
    results: list[Tensor] = []
    for number, like in zip(numbers, likes, strict=True):
        found = gradients.values.pop(number, None)
        found = torch.zeros_like(like) if found is None else found
        results.append(_unshared(found, [gradient, *results]))
    return [*results, _carrying(None)]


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


def as_side_effect(action: Callable[..., None]) -> Tensor:
    """A carrier with `action`, a function of tensors that only changes things outside the graph."""
    return _carrying(action)


def run_side_effect(action: Tensor, *tensors: Tensor) -> None:
    """Much cheaper than an opaque call, since it has no result and no autograd graph."""
    _side_effect(action, tensors, None)


_side_effect.register_fake(lambda *_: _blank_carrier())
_forward.register_autograd(_differentiate, setup_context=_keep)
# Ranks must communicate in one order, so no compiler may move, merge or drop these calls.
for _operator in (_forward, _backward, _side_effect):
    _operator.register_effect(EffectType.ORDERED)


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
