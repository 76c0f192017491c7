"""Compiles a layer as one graph, in which attention, experts and communication are operators."""

import inspect
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from lightron_core.batches import Batch
from lightron_core.engine.opaque import chain_calls, give_carrier
from lightron_core.model.fusing import compiled
from lightron_core.model.layers import Layer
from lightron_core.model.linear import Linear

_INDUCTOR_OPTIONS: dict[str, Any] = {
    # Opaque calls keep tensors for their backward passes, unknown to Inductor.
    "allow_buffer_reuse": False,
    "inplace_buffers": False,
    # Reductions chosen by timing would differ between ranks, and copies of a weight would drift.
    "deterministic": True,
}


@cache
def _chaining() -> Any:
    from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files

    class Chaining(CustomGraphPass):
        def __call__(self, graph: torch.fx.Graph) -> None:
            chain_calls(graph)

        def uuid(self) -> bytes:  # part of the key of Inductor's cache
            return get_hash_for_files((inspect.getfile(chain_calls),))

    return Chaining()


def compile_layer(layer: Layer, backend: str) -> None:
    """Compile `layer.compute` at its first call. Rows and lengths may then change freely."""
    options = None
    if backend == "inductor":
        options = _INDUCTOR_OPTIONS | {"post_grad_custom_post_pass": _chaining()}
    compute = compiled(layer.compute, type(layer).__name__, backend=backend, options=options)

    @cache
    def projections() -> list[Linear]:
        """At the first call, by when every plugin has added its modules."""
        for module in layer.modules():
            give_carrier(module)
        return [module for module in layer.modules() if isinstance(module, Linear)]

    def run(x: Any, batch: Batch, phases: Any) -> Any:
        give_carrier(batch)
        tensors = [t for t in tree_leaves((x, phases, batch.fields)) if isinstance(t, Tensor)]
        for tensor in tensors:
            torch._dynamo.maybe_mark_dynamic(tensor, [0, 1])
        for projection in projections():
            projection._offer_to_graph(tensors[0].dtype)
        try:
            return compute(x, batch, phases)
        finally:
            for projection in projections():  # so that the rounded copies can be freed
                vars(projection)["_graph_inputs"] = None

    vars(layer)["compute"] = run
    vars(layer)["_backend"] = backend


def uses_inductor(model: torch.nn.Module) -> bool:
    return any(vars(module).get("_backend") == "inductor" for module in model.modules())
