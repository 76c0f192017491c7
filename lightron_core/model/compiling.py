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
    is_ready = False

    def run(x: Any, batch: Batch, phases: Any) -> Any:
        nonlocal is_ready
        if not is_ready:  # by now, every plugin has added its modules
            for module in layer.modules():
                give_carrier(module)
            is_ready = True
        give_carrier(batch)
        for tensor in tree_leaves((x, phases, batch.fields)):
            if isinstance(tensor, Tensor):
                torch._dynamo.maybe_mark_dynamic(tensor, [0, 1])
        return compute(x, batch, phases)

    vars(layer)["compute"] = run
