"""Writes a checkpoint as a transformers folder, holding one tensor at a time."""

import json
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch

from lightron_core.api import LightronError, counted, is_url, suggest
from lightron_core.api.family import FAMILIES, at_least_fp32
from lightron_core.api.parallel import Export, LazyTensor
from lightron_core.api.tools import (
    Checkpoint,
    CheckpointWeights,
    Origin,
    PluginChoice,
    Stack,
    TypedTensor,
    as_json,
    as_stored,
    reading_checkpoint,
    write_safetensors,
)
from lightron_plugins.commands.export.adapters import (
    bitsandbytes_settings,
    check_that_peft_has_all,
    unlike_its_base,
)
from lightron_plugins.commands.export.older_readers import for_older_readers

DTYPES = ("float32", "bfloat16", "float16", "float64")
_SHARD_BYTES = 5 * 10**9
_UNFINISHED = ".unfinished"
_BASE = "base"
_ROUTER_BIASES = "score_bias", "correction_bias", "expert_bias"  # their last digits choose experts


def export_run(
    run: Path,
    target: Path,
    dtype: str = "float32",
    adapter_only: bool = False,
    trusted: Sequence[str] = (),
) -> list[str]:
    """Export the newest checkpoint of `run`, and return what the user should be told.

    Of the plugins that the checkpoint names as `file.py:Class`, those in `trusted` may run.
    """
    if dtype not in DTYPES:
        raise LightronError(f"--dtype: found {dtype!r}. {suggest(dtype, DTYPES)}")
    if is_url(target):
        raise LightronError(f"{target}: an export is written to a local folder.")
    if target.exists() and not (target.is_dir() and _is_empty(target)):
        raise LightronError(f"{target} exists already. Remove it, or name a new or empty folder.")
    with reading_checkpoint(run) as checkpoint:
        if not checkpoint:
            raise LightronError(
                f"{run} is no run folder with checkpoints. Give a config's output_dir."
            )
        export = _gather(checkpoint, adapter_only)
        notes = [f"Exported step {checkpoint.manifest['step']} to {target}."]
        base = None
        if adapter_only and (reasons := unlike_its_base(checkpoint)):
            export.base_model = str((target / _BASE).resolve())
            base = _without_additions(checkpoint)
            notes.append(
                f"warning: the adapter needs a base of its own, since {' and '.join(reasons)}. "
                f"It is in {target / _BASE}."
            )
        elif adapter_only and (settings := bitsandbytes_settings(checkpoint)):
            export.files["quantization_config.json"] = as_json(settings)
            notes.append(
                "The adapter was trained on a four-bit base. To have the same, load "
                f"{export.base_model} with the BitsAndBytesConfig in quantization_config.json."
            )
        if adapter_only:
            check_that_peft_has_all(checkpoint)
        for plugin in Stack(plugins_of(checkpoint, trusted)).plugins:
            plugin.edit_export(export)
        if adapter_only and export.weights_name == "model":
            raise LightronError(f"--adapter: {checkpoint.path} was not trained with adapters.")
        with _filling(target) as folder:
            if base:
                _write(checkpoint, base, folder / _BASE, dtype)
            return notes + _write(checkpoint, export, folder, dtype)


def _is_empty(folder: Path) -> bool:
    return all(entry.name in ("lost+found", _UNFINISHED) for entry in folder.iterdir())


def _gather(checkpoint: Checkpoint, adapter_only: bool) -> Export:
    stored, manifest = CheckpointWeights(checkpoint, checked=True), checkpoint.manifest

    def load(name: str) -> torch.Tensor:
        tensor = stored.tensor(name)
        return tensor.load().to(at_least_fp32(tensor.dtype))

    shapes = sorted(stored.shapes.items())
    tensors = {name: LazyTensor(shape, partial(load, name)) for name, shape in shapes}
    if not tensors:
        raise LightronError(f"the checkpoint {checkpoint.path} has no weights.")
    names = [name for name in manifest["files"] if name.startswith("model/")]
    files = {name.removeprefix("model/"): (checkpoint.path / name).read_bytes() for name in names}
    export = Export(tensors, files, adapter_only, manifest["config"]["model"]["name"])
    export.renamed = manifest["renamed"]
    if manifest["config"]["model"].get("router_bias_rate"):
        biases = (name for name in tensors if name.endswith(".score_bias"))
        export.moved = [name for name in biases if name not in manifest["added"]]
    return export


def _without_additions(checkpoint: Checkpoint) -> Export:
    export = _gather(checkpoint, adapter_only=False)
    for name in checkpoint.manifest["added"]:
        export.tensors.pop(name, None)
    return export


def plugins_of(checkpoint: Checkpoint, trusted: Sequence[str]) -> list[PluginChoice]:
    """A checkpoint may be a stranger's, so it cannot name code to run without the user's leave."""
    manifest, choices = checkpoint.manifest, []
    for name, options in manifest["identity"]["plugins"].items():
        if ":" not in name or name in trusted:
            choices.append(PluginChoice.model_validate({name: options}))
        elif name in manifest["export_editors"]:
            raise LightronError(
                f"{checkpoint.path} was trained with the plugin {name}, whose code may have to "
                f"edit the export. To let it run, add `--trust {name}`."
            )
    return choices


def _write(checkpoint: Checkpoint, export: Export, folder: Path, dtype: str) -> list[str]:
    """Returns warnings."""
    manifest = checkpoint.manifest
    origin = Origin.of(checkpoint)
    notes = []
    added = {n: export.tensors.pop(n) for n in manifest["added"] if n in export.tensors}
    if added:
        notes.append(
            f"warning: transformers has no place for {counted(len(added), 'tensor')} such as "
            f"{min(added)}, and computes without them. See lightron_extras.safetensors."
        )
    config = json.loads(export.files.pop("config.json"))
    tensors = export.tensors
    if not export.adapter_only:
        for section in filter(None, (config, config.get("text_config"))):
            section |= {"dtype": dtype, "torch_dtype": dtype}
        export.files["config.json"] = as_json(config)
        tensors = as_stored(tensors, origin.links if origin else _first_links(config, tensors))
        if origin and origin.is_converted:
            tensors = _unconverted(tensors, checkpoint)
        tensors |= origin.carried if origin else {}

    for name, content in for_older_readers(export.files).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    _write_shards(folder, export.weights_name, _typed(tensors, dtype, origin))
    if added:
        write_safetensors(folder / "lightron_extras.safetensors", _typed(added, dtype, origin))
    return notes


def _first_links(config: dict[str, Any], tensors: dict[str, LazyTensor]) -> list[Any]:
    """Release 0.1 saved no links. Its names were transformers', except for its own experts."""
    if not any(name.endswith(".experts.gate_proj") for name in tensors):
        return []
    if config["model_type"] not in FAMILIES.installed():
        return []
    naming = FAMILIES.find(config["model_type"]).component.naming
    return next(naming.forms({name: tensor.shape for name, tensor in tensors.items()}))


def _typed(
    tensors: dict[str, LazyTensor], dtype: str, origin: Origin | None
) -> dict[str, TypedTensor]:
    wanted, exact = getattr(torch, dtype), set(origin.in_fp32 if origin else ())

    def convert(name: str, tensor: LazyTensor) -> TypedTensor:
        if isinstance(tensor, TypedTensor) and not tensor.dtype.is_floating_point:
            return tensor
        stays_exact = name in exact or name.endswith(_ROUTER_BIASES)
        return TypedTensor(
            tensor.shape, tensor.load, at_least_fp32(wanted) if stays_exact else wanted
        )

    return {name: convert(name, tensor) for name, tensor in tensors.items()}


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


def _write_shards(folder: Path, stem: str, tensors: dict[str, TypedTensor]) -> None:
    shards: dict[int, dict[str, TypedTensor]] = {}
    total = 0
    for name, tensor in tensors.items():
        shards.setdefault(total // _SHARD_BYTES, {})[name] = tensor
        total += tensor.nbytes
    if len(shards) == 1:
        write_safetensors(folder / f"{stem}.safetensors", tensors)
        return
    files: dict[str, str] = {}
    for number, shard in enumerate(shards.values(), 1):
        file = f"{stem}-{number:05}-of-{len(shards):05}.safetensors"
        write_safetensors(folder / file, shard)
        files |= dict.fromkeys(shard, file)
    index = {"metadata": {"total_size": total}, "weight_map": files}
    (folder / f"{stem}.safetensors.index.json").write_bytes(as_json(index))


def _unconverted(tensors: dict[str, LazyTensor], checkpoint: Checkpoint) -> dict[str, LazyTensor]:
    """The tensors as transformers would save them. All of them are in memory at once."""
    from transformers import (
        MODEL_FOR_CAUSAL_LM_MAPPING,
        AutoConfig,
        AutoModelForCausalLM,
        AutoModelForImageTextToText,
    )
    from transformers.core_model_loading import revert_weight_conversion

    with torch.device("meta"):
        config = AutoConfig.from_pretrained(checkpoint.model_folder, trust_remote_code=False)
        sees = checkpoint.manifest["has_tower"] or type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING
        kind = AutoModelForImageTextToText if sees else AutoModelForCausalLM
        model = kind.from_config(config, trust_remote_code=False)
    stored = revert_weight_conversion(model, {name: each.load() for name, each in tensors.items()})
    return {key: LazyTensor(tuple(t.shape), partial(stored.get, key)) for key, t in stored.items()}
