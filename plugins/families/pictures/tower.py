"""transformers' vision tower, whose work the ranks that share a row divide among them.

Each distinct picture of a micro-batch goes to one of those ranks, the largest first:

    this rank's pictures -> the tower -> features [placeholders, width]
    -> gathered over the ranks that split the sequence -> put at this rank's own tokens

Along an axis that splits weights, the other ranks' tokens stay zero until its plugin sums them.
"""

import copy
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightron_core.api import error_at
from lightron_core.api.data import ATTACHMENTS, Attached, Attachment, attached_to
from lightron_core.api.family import Init, Linear, Tower, at_least_fp32, to_device
from lightron_core.api.kernels import gradient_of
from lightron_core.api.parallel import Batch, Context, Entry, all_gather, has_values
from lightron_plugins.families.pictures.processor import ImageProcessor, grid_of
from lightron_plugins.families.their_modules import count_weights, declared, in_precision, layers_in
from lightron_plugins.families.torch_private import share_children

FEATURE_INDEX = "feature_index"
"""In `Batch.extras`: for each token of the whole rows, the feature that takes its place, or -1."""
_USUAL_INIT = Init(scale=0.02)


def distinct(rows: Iterable[Attached]) -> list[Attachment]:
    """A picture may stand several times, as in both answers of a pair. It is encoded once."""
    pictures: dict[str, Attachment] = {}
    for picture in (each for attached in rows for each in attached.values()):
        pictures.setdefault(picture.digest, picture)
    return list(pictures.values())


def feature_index(ids: np.ndarray, rows: Sequence[Attached], placeholder_id: int) -> np.ndarray:
    """Features are numbered through the `distinct` pictures."""
    counts = {picture.digest: grid_of(picture).placeholders for picture in distinct(rows)}
    firsts = dict(zip(counts, np.cumsum([0, *counts.values()]), strict=False))
    index = np.full(ids.shape, -1)
    for row, attached in enumerate(rows):
        for start, picture in attached.items():
            columns = np.flatnonzero(ids[row, start : start + picture.length] == placeholder_id)
            index[row, start + columns] = firsts[picture.digest] + np.arange(len(columns))
    return index


def assign(pictures: Sequence[Attachment], ranks: int) -> list[int]:
    """A rank for each. The one with the most patches comes first, and takes the least loaded."""
    loads, owners = [0] * ranks, [0] * len(pictures)
    for number in sorted(range(len(pictures)), key=lambda n: -pictures[n].cost):
        owners[number] = loads.index(min(loads))
        loads[owners[number]] += pictures[number].cost
    return owners


class TheirTower(Tower):
    """What is the same wherever transformers' modules encode the pictures."""

    def __init__(
        self, parts: Iterable[nn.Module], processor: ImageProcessor, dtype: torch.dtype
    ) -> None:
        super().__init__()
        self.processor, self.dtype, self.device = processor, dtype, torch.device("cpu")
        self._layers = layers_in(*parts)
        self._weights = count_weights(*self._layers)

    def layers(self) -> list[nn.Module]:
        return self._layers

    def precision(self) -> AbstractContextManager[Any]:
        return in_precision(self.dtype, self.device)

    def flops_per_token(self) -> float:
        passes = 3 if self.has_trained_layers else 1
        return 2 * passes * self._weights * self.processor.cost_per_token

    @property
    def has_trained_layers(self) -> bool:
        return any(each.requires_grad for layer in self._layers for each in layer.parameters())

    def on_device(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        exact = at_least_fp32(self.dtype)
        moved = {name: to_device(values, self.device) for name, values in inputs.items()}
        return {name: x.to(exact) if x.is_floating_point() else x for name, x in moved.items()}

    def saved_for_backward(self, patches: int, like: Tensor) -> Tensor:
        """For a rehearsal without values, in which transformers' code cannot run: an estimate."""
        vision = self.processor.config.vision_config
        whole_layer = 9 * vision.hidden_size + 2 * vision.intermediate_size
        # A layer whose `forward` a plugin has wrapped is taken to be recomputed.
        kept = [vision.hidden_size if "forward" in vars(e) else whole_layer for e in self._layers]
        is_saved = self.has_trained_layers and torch.is_grad_enabled()
        return like.new_empty(patches, whole_layer + sum(kept) * is_saved, dtype=self.dtype)


class SharedTower(TheirTower):
    def __init__(
        self, parts: Sequence[str], processor: ImageProcessor, dtype: torch.dtype, depths: int
    ) -> None:
        """`parts` are the modules of transformers' base model that make features.

        They are made for the embedding, and then for each of `depths` layers.
        """
        from transformers import AutoModel

        config = copy.deepcopy(processor.config)
        model = declared(lambda: AutoModel.from_config(config, dtype=torch.float32), _USUAL_INIT)
        for name in [name for name, _ in model.named_children() if name not in parts]:
            delattr(model, name)
        super().__init__(model.children(), processor, dtype)
        if dtype != torch.bfloat16:  # there autocast chooses each product's dtype
            _use_own_products(self._layers)
        share_children(self, model)
        vars(self)["inner"] = model
        self.depths, self._width = depths, (1 + depths) * config.get_text_config().hidden_size

    def set_up(self, ctx: Context) -> None:
        mesh = ctx.mesh
        self.device = ctx.device
        self._shards = mesh.group(*mesh.splitting("sequence"))
        self._slices = mesh.group(*mesh.splitting("weights"))
        self._is_here = any(chunk.first for chunk in ctx.chunks)
        self._is_trained = bool(ctx.optional_entries)
        self._threads = max(1, ctx.config.dataset.num_workers)

    def read_ahead(self, rows: Sequence[dict[str, np.ndarray]]) -> None:
        attached = list(map(attached_to, rows))
        if not (self._is_here and (pictures := distinct(attached))):
            return
        shards = self._shards
        owners = assign(pictures, self._slices.size * shards.size)
        here = self._slices.index * shards.size + shards.index
        own = [each for each, owner in zip(pictures, owners, strict=True) if owner == here]
        with ThreadPoolExecutor(self._threads) as pool:
            loaded = pool.map(self.processor.inputs_for, own)
            by_digest = dict(zip((each.digest for each in own), loaded, strict=True))
        for row, theirs in zip(rows, attached, strict=True):
            for start, picture in theirs.items():
                row[ATTACHMENTS][start] = replace(picture, loaded=by_digest.get(picture.digest))

    def forward(self, batch: Batch) -> Tensor:
        """[rows, length, 1 + width]. The first channel is 1 at the tokens that have features."""
        is_cut = batch.places.uncut is not None  # while a model writes, shards have other rows
        shards, own_shard = (self._shards.size, self._shards.index) if is_cut else (1, 0)
        pictures = distinct(batch.attachments)
        # Where each feature will lie among those that this rank's shards make, or else -1.
        sources, made, own = [], [0] * shards, []
        for picture, owner in zip(
            pictures, assign(pictures, self._slices.size * shards), strict=True
        ):
            weights_slice, shard = divmod(owner, shards)
            count = grid_of(picture).placeholders
            if weights_slice != self._slices.index:
                sources.append(np.full(count, -1))
                continue
            sources.append((made[shard] + np.arange(count)) * shards + shard)
            made[shard] += count
            if shard == own_shard:
                own.append(self._encode(picture))

        # A rank without a picture still takes part in the exchange, backward too.
        size = max(1, *made) - made[own_shard], self._width
        padding = torch.zeros(size, dtype=self.dtype, device=self.device)
        features = torch.cat([*own, padding.requires_grad_(self._is_trained)])
        if shards > 1:
            features = all_gather(features.unsqueeze(1), self._shards, 1).flatten(0, 1)
        index = batch.extras[FEATURE_INDEX][:, batch.places.index]
        source = np.concatenate([*sources, [-1]])[index].flatten()
        tokens, taken = (
            to_device(torch.from_numpy(each), self.device)
            for each in (np.flatnonzero(source >= 0), source[source >= 0])
        )
        flagged = F.pad(features.index_select(0, taken), (1, 0), value=1)
        placed = flagged.new_zeros(len(source), 1 + self._width).index_copy(0, tokens, flagged)
        return placed.unflatten(0, index.shape)

    def _encode(self, picture: Attachment) -> Tensor:
        count = grid_of(picture).placeholders
        if not has_values(like := torch.zeros(count, self._width, device=self.device)):
            saved = self.saved_for_backward(picture.cost, like)
            return _Holding.apply(like.to(self.dtype).requires_grad_(self._is_trained), saved)
        inputs = self.on_device(picture.loaded or self.processor.inputs_for(picture))
        with self.precision():
            output = vars(self)["inner"].get_image_features(**inputs, return_dict=True)
        deeper = output.deepstack_features[: self.depths] if self.depths else []
        features = torch.cat([each[0] for each in (output.pooler_output, *deeper)], dim=-1)
        if features.shape != (count, self._width):
            raise error_at(
                picture.place,
                f"the tower makes features of {list(features.shape)} for a picture, and the "
                f"decoder takes {[count, self._width]}. model.processor must fit vision_config",
            )
        return features.to(self.dtype)


def _use_own_products(layers: Iterable[nn.Module]) -> None:
    """Our projections take the kernel table's matmuls, and add to their gradients in place."""
    for parent in [module for layer in layers for module in layer.modules()]:
        for name, child in parent.named_children():
            if type(child) is nn.Linear:
                sizes = ("", child.in_features), ("", child.out_features)
                setattr(parent, name, Linear(*sizes, _USUAL_INIT, bias=child.bias is not None))


class _Holding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, saved: Tensor) -> Tensor:
        ctx.save_for_backward(saved)
        return features.view_as(features)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def with_gradients_for(entries: Sequence[Entry], x: Tensor) -> Tensor:
    """`x`, whose backward pass gives zeros to those of `entries` that have no gradient.

    Ranks that reduce gradients together must have the same ones, with pictures or without.
    """
    return _FillGradients.apply(x, [entry.parameter for entry in entries])


class _FillGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, parameters: list[Tensor]) -> Tensor:
        ctx.parameters = parameters
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        for parameter in ctx.parameters:
            gradient_of(parameter)
        return gradient, None
