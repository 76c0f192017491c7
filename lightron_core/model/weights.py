"""A run's first weights: each rank reads or makes its own boxes, and nothing else."""

import re
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from lightron_core.checkpoint.folder import checkpoint_in
from lightron_core.checkpoint.storage import CheckpointWeights
from lightron_core.engine.context import Context
from lightron_core.engine.layout import even_share
from lightron_core.engine.ledger import Entry
from lightron_core.engine.mesh import stable_seed
from lightron_core.errors import LightronError
from lightron_core.model.base import Model
from lightron_core.model.decoder import Decoder
from lightron_core.model.hub import WEIGHT_FILES
from lightron_core.model.parameters import Box, initialise
from lightron_core.model.pretrained import SafetensorsWeights
from lightron_core.model.source import ModelSource

# Buffers that old releases of transformers saved, and that follow from the config.
_DERIVED = re.compile(r".*(rotary_emb\.inv_freq|(attn|attention)\.(masked_)?bias)")


class Weights(Protocol):
    @property
    def shapes(self) -> dict[str, tuple[int, ...]]: ...
    def fingerprint(self) -> str: ...
    def read(self, targets: dict[str, tuple[Box, Tensor]]) -> None: ...


class _ConvertedWeights:
    """For a foreign model whose files transformers rearranges on loading. It holds them whole."""

    def __init__(self, stored: SafetensorsWeights, source: ModelSource) -> None:
        from transformers import AutoModelForCausalLM

        model, report = AutoModelForCausalLM.from_pretrained(
            stored.folder,
            config=source.config,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            trust_remote_code=source.options.trust_remote_code,
        )
        for kind, keys in report.items():
            if keys:
                raise LightronError(f"model.name: its weights have {kind}: {min(keys)}.")
        self._tensors = model.state_dict()
        self.shapes = {name: tuple(tensor.shape) for name, tensor in self._tensors.items()}
        self.fingerprint = stored.fingerprint

    @torch.no_grad()
    def read(self, targets: dict[str, tuple[Box, Tensor]]) -> None:
        for name, (box, target) in targets.items():
            target.copy_(self._tensors[name][box.slices])


class FirstWeights:
    """Making one checks names and shapes; `fill` reads."""

    def __init__(self, source: ModelSource, model: Model, ctx: Context) -> None:
        self._ledger, self._model_changes = ctx.ledger, ctx.stack.model_changes()
        self._mesh = ctx.mesh
        self._stored: Weights | None = None
        self._keys: dict[Entry, str] = {}
        if source.options.pretrained:
            self._open(source, model)
        for entry in ctx.ledger:
            if entry not in self._keys and entry.declaration.init is None:
                raise LightronError(
                    f"model: {entry.name} has no first values that a rank could make for its own "
                    "part. Start from pretrained weights or, in a plugin, make it with `declare`."
                )

    def fingerprint(self) -> str:
        return self._stored.fingerprint() if self._stored else "random"

    def fill(self, seed: int) -> None:
        held = self._ledger.held()
        if self._stored:
            self._stored.read({self._keys[e]: (e.box, e.tensor) for e in held if e in self._keys})
        for entry in held:
            if entry not in self._keys and (init := entry.declaration.init):
                initialise(
                    entry.tensor, entry.box, entry.shape, init, stable_seed(seed, entry.name)
                )
        self._stored = None

    def _open(self, source: ModelSource, model: Model) -> None:
        name = str(source.options.name)
        if checkpoint := checkpoint_in(Path(name).expanduser()):
            for plugin, options in checkpoint.manifest["identity"]["plugins"].items():
                if self._model_changes.get(plugin, options) != options:
                    raise LightronError(
                        f"model.name: {name} was trained with `{plugin}: {options}`. Give the same "
                        "options, or start from its export."
                    )
            self._match(CheckpointWeights(checkpoint), model)
            return
        folder = source.hub.fetch(name, WEIGHT_FILES, "model.name", source.options.revision)
        stored = SafetensorsWeights(folder, isinstance(model, Decoder))
        try:
            self._match(stored, model)
        except LightronError:
            if isinstance(model, Decoder):
                raise
            self._match(_ConvertedWeights(stored, source), model)

    def _match(self, stored: Weights, model: Model) -> None:
        self._stored, self._keys = stored, {}
        unused = dict(stored.shapes)
        paths = {module: path for path, module in model.named_modules()}
        for entry in self._ledger:
            names = [entry.name, *(f"{paths[module]}.{name}" for module, name in entry.homes[1:])]
            if isinstance(model, Decoder) and model.spec.tied and entry.dims[0] == "vocab":
                names.append("lm_head.weight")
            names.append(entry.name.partition(".")[2])  # a base model's files lack the first word
            keys = [name for name in dict.fromkeys(names) if name in unused]
            if not keys and not entry.declaration.added:
                raise LightronError(f"model.name: its weights lack {entry.name}.")
            for key in keys:
                if (shape := unused.pop(key)) != entry.shape:
                    raise LightronError(
                        f"model.name: {key} is {list(shape)} in its weights, but the config makes "
                        f"it {list(entry.shape)}. Remove the sizes from model.config or, to keep "
                        "them and not the weights, set `model.weights: random`."
                    )
                if key != self._keys.setdefault(entry, key):
                    self._check_tie(stored, keys[0], key, entry.shape)
        if extra := [key for key in unused if not _DERIVED.fullmatch(key)]:
            raise LightronError(
                f"model.name: its weights have {len(extra)} tensor(s) that this model has no place "
                f"for, such as {extra[0]}. They would be lost; give the config and the plugins "
                "that they were trained with."
            )

    def _check_tie(self, stored: Weights, key: str, twin: str, shape: tuple[int, ...]) -> None:
        """Every row is compared, each by one rank."""
        rows = even_share(shape[0], self._mesh.size, self._mesh.rank)
        for start in rows[::4096]:
            box = Box.whole(shape).narrow(0, range(start, min(start + 4096, rows.stop)))
            first, second = torch.empty(2, *box.sizes)
            stored.read({key: (box, first), twin: (box, second)})
            if not torch.equal(first, second):
                raise LightronError(
                    f"model.name: the config ties {twin} to {key}, but the stored two differ. "
                    "Set `model.config: {tie_word_embeddings: false}` to keep both."
                )
