"""Boxes of named tensors, written and read with torch's distributed checkpoint (DCP)."""

import pickle
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.filesystem import FileSystem
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorProperties,
)
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from lightron_core.boxes import Box
from lightron_core.checkpoint.folder import FROZEN, Checkpoint, Damaged
from lightron_core.errors import LightronError, first_line
from lightron_core.torch_private import NAMES_IN_DCP_INDEX

WEIGHTS = "weights/"
Targets = dict[str, tuple[Box, Tensor]]


@dataclass(frozen=True)
class Piece:
    """A box of the whole tensor `key`."""

    key: str
    shape: tuple[int, ...]
    box: Box
    dtype: torch.dtype


Pieces = dict[Piece, Callable[[], Tensor]]


def _chunk(box: Box) -> ChunkStorageMetadata:
    return ChunkStorageMetadata(torch.Size(box.offsets), torch.Size(box.sizes))


class _SavePlanner(dcp.DefaultSavePlanner):
    """DCP's own global plan then checks that the ranks' boxes tile each tensor."""

    def __init__(self, pieces: Pieces, on_piece: Callable[[], None]) -> None:
        super().__init__(flatten_state_dict=False)
        self._pieces, self._on_piece = pieces, on_piece
        self._values = {(piece.key, piece.box.offsets): load for piece, load in pieces.items()}

    def create_local_plan(self) -> dcp.SavePlan:
        return dcp.SavePlan(
            [
                WriteItem(
                    MetadataIndex(piece.key, piece.box.offsets),
                    WriteItemType.SHARD,
                    tensor_data=TensorWriteData(
                        _chunk(piece.box), TensorProperties(piece.dtype), torch.Size(piece.shape)
                    ),
                )
                for piece in self._pieces
            ]
        )

    def resolve_data(self, write_item: WriteItem) -> Tensor:
        self._on_piece()
        return self._values[write_item.index.fqn, tuple(write_item.index.offset or ())]()


def write_pieces(folder: Path, pieces: Pieces, group: Any, on_piece: Callable[[], None]) -> None:
    """Called by all ranks of `group`. Each piece's values are asked for once, one after another."""
    writer = dcp.FileSystemWriter(folder, per_thread_copy_ahead=0)
    planner = _SavePlanner(pieces, on_piece)
    try:
        dcp.save({}, storage_writer=writer, planner=planner, process_group=group)
    except dcp.CheckpointException as error:  # a BaseException
        rank, (cause, _) = min(error.failures.items())
        while cause.__context__ and not isinstance(cause, OSError):
            cause = cause.__context__
        raise LightronError(f"rank {rank}: {first_line(cause)}") from None


class _LoadPlanner(dcp.DefaultLoadPlanner):
    def __init__(self, targets: Targets, stored: Metadata) -> None:
        super().__init__(flatten_state_dict=False)
        self._targets, self._stored = targets, stored

    def create_local_plan(self) -> dcp.LoadPlan:
        stored: Any = self._stored.state_dict_metadata
        return dcp.LoadPlan(
            [
                item
                for key, (box, _) in self._targets.items()
                if box.numel
                for item in create_read_items_for_chunk_list(key, stored[key], [_chunk(box)])
            ]
        )

    def resolve_tensor(self, read_item: dcp.ReadItem) -> Tensor:
        part = Box(tuple(read_item.dest_offsets), tuple(read_item.lengths))
        return self._targets[read_item.dest_index.fqn][1].detach()[part.slices]


class _MetadataUnpickler(pickle.Unpickler):
    """DCP's index is a pickle. Only the plain records that it consists of may be built."""

    _ALLOWED = frozenset(
        [
            "torch.Size",
            *NAMES_IN_DCP_INDEX,
            *(
                f"torch.distributed.checkpoint.metadata.{name}"
                for name in (
                    *("Metadata", "MetadataIndex", "StorageMeta", "TensorProperties"),
                    *("TensorStorageMetadata", "ChunkStorageMetadata"),
                )
            ),
        ]
    )

    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("pathlib") and name.endswith("Path"):
            return lambda *parts: None  # where it was written, which nothing needs
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if is_dtype or f"{module}.{name}" in self._ALLOWED:
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"it asks to run {module}.{name}")


class _FilesOf(FileSystem):
    """Lets DCP read a checkpoint's files wherever they are, also at a URL."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint

    def create_stream(self, path: Any, mode: str) -> Any:
        return path.open(mode)

    def concat_path(self, path: Any, suffix: str) -> Any:
        return self._checkpoint.file(suffix)


class Reader(dcp.FileSystemReader):
    """Reads any box of any tensor on its own, without other ranks."""

    def __init__(self, checkpoint: Checkpoint, checked: bool) -> None:
        super().__init__(Path())
        self.fs = _FilesOf(checkpoint)
        self.path = checkpoint.path
        self.checkpoint = checkpoint
        self._listed = checkpoint.manifest["files"]
        self._checked = set(self._listed if checked else ())

    @cached_property
    def metadata(self) -> Metadata:
        path = self.checkpoint.path
        try:
            metadata = self._index("")
            if f"{FROZEN}.metadata" in self._listed:
                frozen = self._index(FROZEN)
                metadata.state_dict_metadata |= frozen.state_dict_metadata
                metadata.storage_data = (metadata.storage_data or {}) | frozen.storage_data
            files = {stored.relative_path for stored in metadata.storage_data.values()}
            tensors = metadata.state_dict_metadata.values()
            if not all(tensor.chunks for tensor in tensors) or files - set(self._listed):
                raise ValueError("it does not fit the checkpoint's files")
            return metadata
        except Exception as error:
            if isinstance(error, OSError) and not isinstance(error, FileNotFoundError):
                raise LightronError(f"{path} cannot be read: {error.strerror}.") from None
            raise Damaged(
                f"the checkpoint {path} has a bad .metadata: {first_line(error)}."
            ) from None

    def _index(self, folder: str) -> Any:
        with self.checkpoint.file(f"{folder}.metadata").open("rb") as stream:
            metadata = _MetadataUnpickler(stream).load()
        for stored in metadata.storage_data.values():
            stored.relative_path = folder + stored.relative_path
        return metadata

    @cached_property
    def frozen_keys(self) -> set[str]:
        stored = self.metadata.storage_data.items()
        return {index.fqn for index, at in stored if at.relative_path.startswith(FROZEN)}

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        stored: Any = self.metadata.state_dict_metadata
        return {key: tuple(tensor.size) for key, tensor in stored.items()}

    def dtype(self, key: str) -> torch.dtype:
        stored: Any = self.metadata.state_dict_metadata[key]
        return stored.properties.dtype

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        return self.metadata

    def read(self, targets: Targets) -> None:
        planner = _LoadPlanner(targets, self.metadata)
        plan = planner.create_local_plan()
        self.set_up_storage_reader(self.metadata, is_coordinator=True)
        files = {self.storage_data[item.storage_index].relative_path for item in plan.items}
        self.checkpoint.check(files - self._checked)
        self._checked |= files
        try:
            self.read_data(plan, planner).wait()
        except OSError as error:
            raise LightronError(f"{self.path} cannot be read: {error.strerror}.") from None

    def whole(self, key: str) -> Tensor:
        tensor = torch.empty(self.shapes[key], dtype=self.dtype(key))
        self.read({key: (Box.whole(self.shapes[key]), tensor)})
        return tensor
