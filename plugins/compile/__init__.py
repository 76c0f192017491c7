"""torch.compile: one graph for each kind of layer.

The graph has the projections, and the norms, RoPE, activations and routers that the compiler fuses.
Attention, experts, communication and the weights' gradients stand in it as operators that run as
they do without it. So those gradients are still added in place or postponed, and other documents
need no new graph.
"""

from types import MappingProxyType
from typing import Literal

from lightron_core import Context, Decoder, Layer, Options, Plugin, compile_layer, hookimpl


class CompileOptions(Options):
    backend: Literal["inductor", "aot_eager"] = "inductor"
    """`aot_eager` traces alike but makes no kernels: it needs no C++ compiler and gains nothing."""


class Compile(Plugin):
    """Compile each layer with torch.compile."""

    options_model = CompileOptions
    needs_seams = True
    reads_declarations = True
    test_options = MappingProxyType({"backend": "aot_eager"})

    @hookimpl
    def wrap_model(self, ctx: Context, model: Decoder) -> None:
        ctx.work_factor *= 5762 / 6667  # torchtitan's tokens a second for an 8B, without and with
        for layer in model.modules_of(Layer):
            compile_layer(layer, self.options.backend)
