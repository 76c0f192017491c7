"""A checkpoint's weights as values, whether or not a codec has stored them."""

from collections.abc import Iterable, Iterator
from dataclasses import asdict
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightron_core.boxes import Box
from lightron_core.cache import digest
from lightron_core.checkpoint.folder import Checkpoint
from lightron_core.checkpoint.storage import WEIGHTS, Reader, Targets
from lightron_core.checkpoint.tensor_files import TypedTensor
from lightron_core.codec import Codec
from lightron_core.engine.ledger import Entry


def describe_codecs(entries: Iterable[Entry]) -> list[dict[str, Any]]:
    """For a manifest: each codec in full, with the columns of each matrix that it stores."""
    columns: dict[Codec, dict[str, int]] = {}
    for entry in entries:
        if entry.codec:
            columns.setdefault(entry.codec, {})[entry.name] = entry.shape[-1]
    return [asdict(codec) | {"columns": own} for codec, own in columns.items()]


def _described(manifest: dict[str, Any]) -> Iterator[tuple[str, Codec, int]]:
    for each in manifest["codecs"]:
        codec = Codec(each["name"], tuple(each["levels"]), each["block"], each["scale_dtype"])
        yield from ((name, codec, columns) for name, columns in each["columns"].items())


def codecs_in(manifest: dict[str, Any]) -> dict[str, Codec]:
    return {name: codec for name, codec, _ in _described(manifest)}


class CheckpointWeights:
    """A checkpoint's weights, under Lightron's names."""

    def __init__(self, checkpoint: Checkpoint, checked: bool = False) -> None:
        """Unless its files are `checked` already, each is compared with its checksum when read."""
        self._reader = Reader(checkpoint, checked)
        stored = self._reader.shapes.items()
        self.shapes = {k.removeprefix(WEIGHTS): s for k, s in stored if k.startswith(WEIGHTS)}
        self.quantised = codecs_in(checkpoint.manifest)
        for name, _, columns in _described(checkpoint.manifest):
            self.shapes[name] = *self.shapes[name][:-1], columns

    def tensor(self, key: str) -> TypedTensor:
        shape = self.shapes[key]
        if key in self.quantised:
            return TypedTensor(shape, partial(self._decoded, key, Box.whole(shape)), torch.float32)
        load = partial(self._reader.whole, WEIGHTS + key)
        return TypedTensor(shape, load, self._reader.dtype(WEIGHTS + key))

    def fingerprint(self) -> str:
        return digest(self._reader.checkpoint.manifest["files"])

    def read(self, targets: Targets) -> None:
        self._reader.read(
            {WEIGHTS + n: each for n, each in targets.items() if n not in self.quantised}
        )
        for name in targets.keys() & self.quantised.keys():
            box, target = targets[name]
            target.detach().copy_(self._decoded(name, box))

    def codec(self, key: str, transposed: bool) -> Codec | None:
        return None if transposed else self.quantised.get(key)

    def read_scales(self, targets: Targets) -> None:
        """As `read`, but it gives each value's scale."""
        for name, (box, target) in targets.items():
            codec = self.quantised[name]
            scales = codec.split(self._bytes(name, box))[1].flatten(-2)
            target.copy_(codec.narrowed(scales.repeat_interleave(codec.block, dim=-1), box))

    def _decoded(self, name: str, box: Box) -> Tensor:
        codec = self.quantised[name]
        return codec.narrowed(codec.decode(self._bytes(name, box)), box)

    def _bytes(self, name: str, box: Box) -> Tensor:
        blocks = self.quantised[name].bytes_of(box)
        stored = torch.empty(blocks.sizes, dtype=torch.uint8)
        self._reader.read({WEIGHTS + name: (blocks, stored)})
        return stored
