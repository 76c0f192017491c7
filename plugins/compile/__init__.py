"""torch.compile: one graph for each kind of layer, and one for the loss's passes over the logits.

The graph has the norms, RoPE, activations and routers, which the compiler fuses. Projections,
attention, experts and communication stand in it as operators that run as they do without it. So
weight gradients are still added in place or postponed, and other documents need no new graph.
"""

from types import MappingProxyType
from typing import Literal

from lightron_core import Decoder, Head, Layer, Options, Plugin, compile_layer, compiled, hookimpl


class CompileOptions(Options):
    backend: Literal["inductor", "aot_eager"] = "inductor"
    """`aot_eager` traces alike but makes no kernels: it needs no C++ compiler and gains nothing."""


class Compile(Plugin):
    """Compile each layer, and the loss, with torch.compile."""

    options_model = CompileOptions
    needs_seams = True
    reads_declarations = True
    test_options = MappingProxyType({"backend": "aot_eager"})

    @hookimpl
    def wrap_model(self, model: Decoder) -> None:
        for layer in model.modules_of(Layer):
            compile_layer(layer, self.options.backend)
        for head in model.modules_of(Head):
            head.score = compiled(head.score, self.options.backend, dynamic=True)
