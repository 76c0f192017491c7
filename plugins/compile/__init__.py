"""torch.compile, one layer at a time, and the loss's passes over the logits.

All layers share one compiled function. Attention, routing and communication stay outside its
graphs, and sizes are symbolic, so a batch with other documents or another length reuses them.
"""

from types import MappingProxyType
from typing import Literal

import torch

from lightron_core import Decoder, Head, Layer, Options, Plugin, hookimpl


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
        compiled = torch.compile(backend=self.options.backend, dynamic=True)
        for layer in model.modules_of(Layer):
            layer.compute = compiled(layer.compute)
        for head in model.modules_of(Head):
            head.score = compiled(head.score)
