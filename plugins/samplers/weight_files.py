"""Writes the present weights as a folder that a server loads."""

from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from lightron_core.api import first_line
from lightron_core.api.parallel import Export
from lightron_core.api.tools import as_json

_SHARD_BYTES = 2 << 30  # the most that the writing rank holds at once


def write_export(export: Export, folder: Path, dtype: torch.dtype, writes: bool) -> str | None:
    """All ranks call it, and one `writes`. A failure is returned, so that none is left waiting."""
    failure = None
    shard: dict[str, Tensor] = {}
    file_of: dict[str, str] = {}
    for number, (name, lazy) in enumerate(export.tensors.items(), 1):
        tensor = lazy.load()
        if not writes or failure:
            continue
        is_matrix = tensor.ndim > 1 and tensor.is_floating_point()
        shard[name] = tensor.to("cpu", dtype if is_matrix else tensor.dtype, copy=True).contiguous()
        is_last = number == len(export.tensors)
        if is_last or sum(each.nbytes for each in shard.values()) > _SHARD_BYTES:
            is_only = is_last and not file_of
            file = f"{export.weights_name}{'' if is_only else f'-{number:05}'}.safetensors"
            file_of |= dict.fromkeys(shard, file)
            index = {
                f"{export.weights_name}.safetensors.index.json": as_json(
                    {"metadata": {}, "weight_map": file_of}
                )
            }
            small = export.files | ({} if is_only else index) if is_last else {}
            failure, shard = _write(folder, file, shard, small), {}
    return failure


def _write(
    folder: Path, file: str, shard: dict[str, Tensor], small: dict[str, bytes]
) -> str | None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        save_file(shard, folder / file, {"format": "pt"})
        for name, content in small.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(content)
    except (OSError, SafetensorError) as error:
        return f"{folder} cannot be written: {first_line(error)}."
    return None
