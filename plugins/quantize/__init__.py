"""A quantised base: the frozen matrices inside the layers are stored in four or eight bits.

After `lora` this is QLoRA. A product dequantises its matrix, uses it and drops it, in forward and
again in backward. The blocks that share a scale are those of the whole matrix, so plugins that cut
or shard it move the same codes, and every stack computes with the same values.

formats.py has the levels, kernels.py and decoding.py dequantise, and modules.py has modules do so.
"""

import math
from collections import Counter
from functools import partial
from typing import Literal

from pydantic import Field
from torch import nn

from lightron_core.api import Options, counted, event, size_in_words, suggest
from lightron_core.api.family import Model
from lightron_core.api.learning import make_objective
from lightron_core.api.parallel import (
    Codec,
    Context,
    Entry,
    Plugin,
    Summary,
    Trait,
    hookimpl,
    name_matches,
)
from lightron_core.api.sampling import free_memory
from lightron_plugins.quantize.decoding import Dequantiser
from lightron_plugins.quantize.formats import FORMATS, NF4
from lightron_plugins.quantize.kernels import DEQUANTISE
from lightron_plugins.quantize.modules import decode_in, is_matrix


class QuantizeOptions(Options):
    format: Literal["nf4", "int8"] | None = None
    """By default nf4, but a model whose files are quantised stays exactly as they have it."""
    skip: list[str] = Field([])
    """Patterns, as in `model.frozen`, of matrices that stay as they are, such as `gate`."""
    teacher: bool = True
    """Quantise the objective's teacher too."""
    reference: bool = False
    """Also quantise a reference's copies of trained matrices. It then starts unlike the model."""


class Quantize(Plugin):
    """Store the layers' frozen matrices in four or eight bits."""

    options_model = QuantizeOptions
    options: QuantizeOptions
    does = (Trait.CHANGES_MODEL,)
    follows = (Trait.CHANGES_MODEL,)
    changes_teacher = True
    reads_declarations = True
    handles_shared_prompts = True
    test_options = None  # it needs something frozen

    @classmethod
    def memory_advice(cls, ctx: Context) -> tuple[int, str]:
        if any(is_matrix(entry) and not entry.trainable for entry in ctx.ledger.held()):
            return 20, "Add `quantize` to plugins, after any `lora`, in a new output_dir"
        return 20, "Train adapters on a four-bit base: begin plugins with `lora` and `quantize`"

    @hookimpl
    def wrap_model(self, ctx: Context, model: Model) -> None:
        self._warnings: list[str] = []
        second = make_objective(ctx.config.objective).second_model
        has_teacher, has_reference = bool(second and second.name), bool(second and not second.name)
        if self.options.reference and not (has_reference or model.stored_codecs()):
            raise self.error(f"reference: {ctx.config.objective.name} has no reference model.")
        self._codecs = self._choose(ctx, model)
        if ctx.trained and has_teacher and not self.options.teacher:
            self._codecs = {}
        elif ctx.trained and has_reference and not self.options.reference:
            trained = ctx.trained.ledger
            self._codecs = {e: codec for e, codec in self._codecs.items() if trained[e.name].codec}
        serves_second = self.options.reference or (has_teacher and self.options.teacher)
        if not (self._codecs or serves_second or ctx.trained):
            raise self.error(
                "no matrix inside the layers is frozen and outside `skip`, so there is none to "
                "quantise. List `lora` before it, or name some in model.frozen."
            )
        self._dequantiser = Dequantiser()
        for entry, codec in self._codecs.items():
            entry.encode(codec)
            decode_in(entry, ctx.dtype, self, partial(self._dequantiser.values, entry))
        vars(model)["operations"] = [*getattr(model, "operations", ()), (DEQUANTISE,)]

    @event
    def before_sampling(self, ctx: Context, reserved_bytes: int) -> None:
        """Dequantising takes several times as long as one token's product."""
        single = (e for e in self._codecs if e.held and len(e.shape) == 2)
        size = 2 * sum(entry.parameter.numel() for entry in single) * ctx.dtype.itemsize
        if size + reserved_bytes < free_memory(ctx.device) / 2:
            self._dequantiser.kept = {}

    @event
    def after_sampling(self) -> None:
        self._dequantiser.kept = None

    def summarise_set_up(self) -> Summary:
        if not self._codecs:
            return Summary()
        counts = Counter(codec.name for codec in self._codecs.values())
        kinds = ", ".join(f"{n:,} as {name}" for name, n in counts.items())
        size = size_in_words(sum(math.prod(entry.stored_shape) for entry in self._codecs))
        return Summary({"quantised matrices": f"{kinds}, in {size}"}, self._warnings)

    def _choose(self, ctx: Context, model: Model) -> dict[Entry, Codec]:
        matrices = self._frozen_matrices(ctx, model)
        stored = model.stored_codecs()
        if stored and not self.options.format:
            return {entry: stored[entry.name] for entry in matrices if entry.name in stored}
        wanted = FORMATS[self.options.format or NF4.name]
        own = {entry: stored.get(entry.name, wanted) for entry in matrices}
        if others := [codec for codec in own.values() if codec.name != wanted.name]:
            self._warnings.append(
                f"{counted(len(others), 'quantised tensor')} of {others[0].name} will be rounded "
                f"again, to {wanted.name}. Leave out quantize's `format` to keep them as they are"
            )
        return {e: codec if codec.name == wanted.name else wanted for e, codec in own.items()}

    def _frozen_matrices(self, ctx: Context, model: Model) -> list[Entry]:
        layers: list[nn.Module] = [*model.blocks().values()]
        layers += [layer for tower in model.towers for layer in tower.layers()]
        matrices = [
            entry
            for entry in ctx.ledger.within(*layers)
            if is_matrix(entry) and not entry.declaration.added
        ]
        for pattern in self.options.skip:
            if not (ctx.trained or any(name_matches(e.name, pattern) for e in matrices)):
                words = {w for e in matrices for w in e.name.split(".") if not w.isdigit()}
                raise self.error(f"skip: no matrix matches {pattern!r}. {suggest(pattern, words)}")
        return [
            entry
            for entry in matrices
            if not (entry.trainable or any(name_matches(entry.name, p) for p in self.options.skip))
        ]
