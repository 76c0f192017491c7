"""Compiles a layer as one graph, in which attention, experts and communication are operators."""

from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightron_core.api.family import Layer, Linear
from lightron_core.api.kernels import (
    COMPILER,
    add_weight_gradient,
    bypasses_autograd,
    carrying,
    compiled,
    give_carrier,
    may_vary,
    rounded,
)
from lightron_core.api.parallel import Batch, Plugin, seams
from lightron_plugins.compile.operators import call_whole, chain_calls, run_side_effect
from lightron_plugins.compile.torch_private import as_inductor_pass, tensors_in

_INDUCTOR_OPTIONS: dict[str, Any] = {
    # Opaque calls keep tensors for their backward passes, unknown to Inductor.
    "allow_buffer_reuse": False,
    "inplace_buffers": False,
    # Reductions chosen by timing would differ between ranks, and copies of a weight would drift.
    "deterministic": True,
}


def compile_at_first_call(plugin: Plugin, layer: Layer, backend: str) -> None:
    """Rows and lengths may then change freely."""
    options = None
    if backend == "inductor":
        options = _INDUCTOR_OPTIONS | {"post_grad_custom_post_pass": as_inductor_pass(chain_calls)}
    compute = compiled(layer.compute, type(layer).__name__, backend=backend, options=options)

    @cache
    def projections() -> list[Linear]:
        """At the first call, by when every plugin has added its modules."""
        for module in layer.modules():
            give_carrier(module)
            if isinstance(module, Linear):
                seams.graph_product.replace(module, _multiply_in_graph, by=plugin)
        return [module for module in layer.modules() if isinstance(module, Linear)]

    def run(_: Any, x: Any, batch: Batch, phases: Any) -> Any:
        give_carrier(batch)
        tensors = tensors_in((x, phases, batch.fields))
        for tensor in tensors:
            may_vary(tensor, [0, 1])
        for projection in projections():
            vars(projection)["graph_inputs"] = _graph_inputs(projection, tensors[0].dtype)
        try:
            return compute(x, batch, phases)
        finally:
            for projection in projections():  # so that the rounded copies can be freed
                vars(projection)["graph_inputs"] = None

    if COMPILER.opaque_call is not call_whole:
        seams.opaque_call.replace(COMPILER, call_whole, by=plugin)
    seams.compute.wrap(layer, run, by=plugin)


def _graph_inputs(module: Linear, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor] | None:
    """The weight, its copy in `dtype`, and a carrier of what adds its gradient."""
    weight = module.weight
    if module.decoders or module.matmul is not torch.matmul or not bypasses_autograd(weight):
        return None
    add = partial(add_weight_gradient, weight, module.backlog, torch.matmul)
    return weight, rounded(weight, dtype).detach(), carrying(add)


def _multiply_in_graph(module: Any, x: Tensor) -> Tensor:
    # A graph has a backward pass for a product only if an input of the graph needs it.
    if torch.is_grad_enabled() and not x.requires_grad:
        return F.linear(x, module.weight.to(x.dtype))
    if module.graph_inputs:
        weight, matrix, add_gradient = module.graph_inputs
        if weight is module.weight and matrix.dtype == x.dtype:
            if weight.requires_grad and torch.is_grad_enabled():
                return _GraphLinear.apply(x, matrix, add_gradient)
            return F.linear(x, matrix)
    return module.multiply(x)


class _GraphLinear(torch.autograd.Function):
    """A projection in a compiled graph. Only the weight's gradient leaves the graph for Python."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, matrix: Tensor, add_gradient: Tensor) -> Tensor:
        ctx.save_for_backward(x, matrix, add_gradient)
        return F.linear(x, matrix)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        x, matrix, add_gradient = ctx.saved_tensors
        run_side_effect(add_gradient, gradient, x)
        return gradient @ matrix, None, None
