"""Writes a checkpoint as a transformers folder, holding one tensor at a time."""

import json
import math
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path

import torch
from torch import Tensor

from lightron_core.checkpoint.folder import Checkpoint, reading_checkpoint
from lightron_core.checkpoint.model_files import as_json, for_older_readers
from lightron_core.checkpoint.storage import WEIGHTS, Reader
from lightron_core.config.schema import PluginChoice
from lightron_core.engine.stack import Stack
from lightron_core.errors import LightronError, suggest
from lightron_core.model.pretrained import stored_names

DTYPES = {"float32": "F32", "bfloat16": "BF16", "float16": "F16", "float64": "F64"}
_SHARD_BYTES = 5 * 10**9
_UNFINISHED = ".unfinished"


@dataclass(frozen=True)
class LazyTensor:
    shape: tuple[int, ...]
    load: Callable[[], Tensor]


@dataclass
class Export:
    """What will be written. Plugins that changed the model edit it first."""

    tensors: dict[str, LazyTensor]
    files: dict[str, bytes]
    adapter_only: bool
    """The user asked for what a plugin added, without the model."""
    base_model: str | None
    weights_name: str = "model"


def export_run(
    run: Path, target: Path, dtype: str = "float32", adapter_only: bool = False
) -> list[str]:
    """Export the newest checkpoint of `run`, and return what the user should be told."""
    if dtype not in DTYPES:
        raise LightronError(f"--dtype: found {dtype!r}. {suggest(dtype, DTYPES)}")
    if target.exists() and not (target.is_dir() and _is_empty(target)):
        raise LightronError(f"{target} exists already. Remove it, or name a new or empty folder.")
    with reading_checkpoint(run) as checkpoint:
        if not checkpoint:
            raise LightronError(
                f"{run} is no run folder with checkpoints. Give a config's output_dir."
            )
        return _export(checkpoint, target, dtype, adapter_only)


def _is_empty(folder: Path) -> bool:
    return all(entry.name in ("lost+found", _UNFINISHED) for entry in folder.iterdir())


def _export(checkpoint: Checkpoint, target: Path, dtype: str, adapter_only: bool) -> list[str]:
    export = _gather(checkpoint, adapter_only)
    notes = [f"Exported step {checkpoint.manifest['step']} to {target}."]
    added = {n: export.tensors.pop(n) for n in checkpoint.manifest["added"] if n in export.tensors}
    if added:
        notes.append(
            f"warning: transformers has no place for {len(added)} tensor(s) such as {min(added)}, "
            "and computes without them. They are in lightron_extras.safetensors."
        )
    config = json.loads(export.files.pop("config.json")) | {"dtype": dtype, "torch_dtype": dtype}
    if not adapter_only:
        export.files["config.json"] = as_json(config)

    with _filling(target) as folder:
        for name, content in for_older_readers(export.files).items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(content)
        _write_shards(folder, export.weights_name, _as_stored(export, config["model_type"]), dtype)
        if added:
            _write_safetensors(folder / "lightron_extras.safetensors", added, dtype)
    return notes


@contextmanager
def _filling(target: Path) -> Iterator[Path]:
    """A folder to write in, whose files reach `target` only once all of them are whole."""
    target, existed = target.resolve(), target.exists()
    # A folder that exists may be a mount point, which cannot be replaced or written beside.
    folder = target / _UNFINISHED if existed else target.with_name(f".{target.name}{_UNFINISHED}")
    try:
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        yield folder
        if existed:  # the config comes last, since readers take it for a sign of the rest
            for file in sorted(folder.iterdir(), key=lambda f: f.name.endswith("config.json")):
                file.rename(target / file.name)
        else:
            folder.rename(target)
    except OSError as error:
        raise LightronError(f"{target} cannot be written: {error.strerror}.") from None
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _gather(checkpoint: Checkpoint, adapter_only: bool) -> Export:
    reader, manifest = Reader(checkpoint, checked=True), checkpoint.manifest
    tensors = {
        key.removeprefix(WEIGHTS): LazyTensor(shape, partial(reader.whole, key))
        for key, shape in sorted(reader.shapes.items())
        if key.startswith(WEIGHTS)
    }
    if not tensors:
        raise LightronError(f"the checkpoint {checkpoint.path} has no weights.")
    names = [name for name in manifest["files"] if name.startswith("model/")]
    files = {name.removeprefix("model/"): (checkpoint.path / name).read_bytes() for name in names}
    export = Export(tensors, files, adapter_only, manifest["config"]["model"]["name"])
    choices = [
        PluginChoice.model_validate({n: o}) for n, o in manifest["identity"]["plugins"].items()
    ]
    # Only installed plugins: a checkpoint must not be able to name code to run.
    for plugin in Stack([choice for choice in choices if ":" not in choice.name]).plugins:
        plugin.edit_export(export)
    if adapter_only and export.weights_name == "model":
        raise LightronError(f"--adapter: {checkpoint.path} was not trained with adapters.")
    return export


def _as_stored(export: Export, family: str) -> dict[str, LazyTensor]:
    stack_of = lru_cache(maxsize=1)(lambda tensor: tensor.load())

    def expert(tensor: LazyTensor, index: int) -> LazyTensor:
        return LazyTensor(tensor.shape[1:], lambda: stack_of(tensor)[index])

    return {
        stored: tensor if index is None else expert(tensor, index)
        for name, tensor in export.tensors.items()
        for stored, index in stored_names(name, tensor.shape, family)
    }


def _bytes_of(tensor: LazyTensor, dtype: str) -> int:
    return math.prod(tensor.shape) * int(getattr(torch, dtype).itemsize)


def _write_shards(folder: Path, stem: str, tensors: dict[str, LazyTensor], dtype: str) -> None:
    shards: dict[int, dict[str, LazyTensor]] = {}
    total = 0
    for name, tensor in tensors.items():
        shards.setdefault(total // _SHARD_BYTES, {})[name] = tensor
        total += _bytes_of(tensor, dtype)
    if len(shards) == 1:
        _write_safetensors(folder / f"{stem}.safetensors", tensors, dtype)
        return
    files: dict[str, str] = {}
    for number, shard in enumerate(shards.values(), 1):
        file = f"{stem}-{number:05}-of-{len(shards):05}.safetensors"
        _write_safetensors(folder / file, shard, dtype)
        files |= dict.fromkeys(shard, file)
    index = {"metadata": {"total_size": total}, "weight_map": files}
    (folder / f"{stem}.safetensors.index.json").write_bytes(as_json(index))


def _write_safetensors(path: Path, tensors: dict[str, LazyTensor], dtype: str) -> None:
    """A header, then the bytes. The library's own writer wants all tensors at once."""
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, tensor in tensors.items():
        start, end = end, end + _bytes_of(tensor, dtype)
        header[name] = {"dtype": DTYPES[dtype], "shape": tensor.shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for tensor in tensors.values():
            values = tensor.load().to(getattr(torch, dtype)).reshape(-1)
            file.write(values.view(torch.uint8).numpy().data)
