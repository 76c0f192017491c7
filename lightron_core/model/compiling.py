"""Compiles a layer as one graph, in which attention, experts and communication are operators."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from lightron_core.batches import Batch
from lightron_core.engine.opaque import give_carrier
from lightron_core.model.layers import Layer

_INDUCTOR_OPTIONS: dict[str, Any] = {
    # Opaque calls keep tensors for their backward passes, unknown to Inductor.
    "allow_buffer_reuse": False,
    "inplace_buffers": False,
    # Reductions chosen by timing would differ between ranks, and copies of a weight would drift.
    "deterministic": True,
}
_MOST_GRAPHS = 64  # for each kind of layer: training or not, one row or several, and so on


def compiled(
    function: Callable[..., Any], backend: str, dynamic: bool | None = None
) -> Callable[..., Any]:
    """`function` compiled with the options that keep ranks alike."""
    options = _INDUCTOR_OPTIONS if backend == "inductor" else None
    return torch.compile(function, backend=backend, dynamic=dynamic, options=options)


def compile_layer(layer: Layer, backend: str) -> None:
    """Compile `layer.compute` at its first call. Rows and lengths may then change freely."""
    compute, is_ready = compiled(layer.compute, backend), False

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
        with torch._dynamo.config.patch(recompile_limit=_MOST_GRAPHS):
            return compute(x, batch, phases)

    vars(layer)["compute"] = run
