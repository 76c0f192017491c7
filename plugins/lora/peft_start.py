"""Begins from a peft folder. Each key of its config and each tensor is used or refused by name."""

import json
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from lightron_core.api.family import Model
from lightron_core.api.parallel import Box, Context, Entry, Plugin, seams
from lightron_plugins.lora.peft_files import EMBEDDING, PREFIX, peft_name

# Keys that leave what a saved adapter computes alone, or that its tensors bear out.
_ANY_VALUE = {
    *("r", "lora_alpha", "lora_dropout", "peft_version", "auto_mapping", "inference_mode"),
    *("base_model_name_or_path", "revision", "runtime_config", "fan_in_fan_out", "bias"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("modules_to_save", "ensure_weight_tying", "megatron_core", "qalora_group_size", "eva_config"),
}
_PLAIN_VALUES: dict[str, list[object]] = {
    "peft_type": ["LORA"],
    "task_type": ["CAUSAL_LM"],
    # The others, such as PiSSA and OLoRA, take the adapter's first values out of the base.
    "init_lora_weights": [True, "gaussian", "eva", "orthogonal"],
}


def read_adapter(plugin: Plugin, ctx: Context, model: Model, folder: Path) -> list[str]:
    """Have each rank read its own part of every tensor that the folder has. Returns warnings."""
    file = folder / "adapter_model.safetensors"
    try:
        config = json.loads((folder / "adapter_config.json").read_bytes())
        with safe_open(file, "pt") as stored:
            shapes = {key: tuple(stored.get_slice(key).get_shape()) for key in list(stored.keys())}
    except (OSError, ValueError, SafetensorError) as error:
        raise plugin.error(f"start: {folder} is no peft folder: {error}") from None
    warnings = _check_config(plugin, config, folder)

    keys = {key.removeprefix(PREFIX).replace(".base_layer.", "."): key for key in shapes}
    renamed = model.naming.renamed({e.name: e.shape for e in ctx.ledger}) if model.naming else {}
    targets, full = config.get("target_modules"), config.get("modules_to_save")
    advice = f"Its targets are {targets}, and it trains {full or 'nothing'} in full."
    is_tied = not any(e.name.endswith(("lm_head.weight", "embed_out.weight")) for e in ctx.ledger)
    for entry in ctx.ledger:
        is_adapter = "lora_" in entry.name
        name = (
            peft_name(plugin, entry.name, renamed)
            if is_adapter
            else renamed.get(entry.name, entry.name)
        )
        own = [keys.pop(name)] if name in keys else []
        if is_tied and EMBEDDING.fullmatch(entry.name):
            own = _of_tied_pair(plugin, config, own, keys.pop("lm_head.weight", None))
        if (is_adapter and not own) or any(shapes[key] != entry.shape for key in own):
            raise plugin.error(
                f"start: {folder} has no {PREFIX}{name} of shape {list(entry.shape)}. {advice}"
            )
        if own:
            read = partial(_first_values, plugin, file, entry, own)
            seams.first_values.replace(entry, read, by=plugin)
    if keys:
        raise plugin.error(f"start: {next(iter(keys.values()))} would be lost. {advice}")
    return warnings


def _check_config(plugin: Plugin, config: Any, folder: Path) -> list[str]:
    if not isinstance(config, dict):
        raise plugin.error(f"start: {folder} is no peft folder: its config has no keys.")
    for key, value in config.items():
        if value and key not in _ANY_VALUE and value not in _PLAIN_VALUES.get(key, ()):
            raise plugin.error(
                f"start: {folder} sets {key} to {value!r:.60}, which is not plain LoRA. Merge it "
                "with peft, and give the result as model.name."
            )
    options = plugin.options
    if (theirs := (config.get("r"), config.get("lora_alpha"))) != (options.rank, options.alpha):
        raise plugin.error("start: set `rank: {}, alpha: {}`, as {} has.".format(*theirs, folder))
    if config.get("lora_dropout") and "dropout" not in options.model_fields_set:
        return [
            f"{folder} has a lora_dropout of {config['lora_dropout']}, and this run none. Set "
            "lora's `dropout`"
        ]
    return []


def _of_tied_pair(plugin: Plugin, config: Any, embedding: list[str], head: str | None) -> list[str]:
    """peft unties the two if `modules_to_save` names only one."""
    saved = [key for key in (*embedding, head) if key and ".base_layer." not in key]
    kept = config.get("modules_to_save") or ()
    is_named = any(f".{module}." in key for key in saved for module in kept)
    if len(saved) == 1 and is_named and not config.get("ensure_weight_tying"):
        raise plugin.error(
            f"start: {saved[0]} was trained apart from the matrix that this model ties it to. "
            "Merge the adapter with peft, and give the result as model.name."
        )
    return [*embedding, *([head] if head else [])]


def _first_values(plugin: Plugin, file: Path, entry: Entry, keys: list[str], box: Box) -> Tensor:
    with safe_open(file, "pt") as stored:
        first, *twins = (stored.get_slice(key)[box.slices] for key in keys)
    if not all(_are_same(first, twin) for twin in twins):
        raise plugin.error(
            f"start: {keys[0]} and {keys[1]} differ, and this model ties them. Merge the adapter "
            "with peft, and give the result as model.name."
        )
    if entry.codec:
        raise plugin.error(f"start: it has {keys[0]}. Add {entry.name} to `full`.")
    if entry.trainable or not isinstance(entry.parameter, torch.nn.Parameter):
        return first
    # peft also stores some tensors as the base has them, such as an adapted head's.
    if not _are_same(first, base := entry.tensor.detach().cpu()):
        raise plugin.error(
            f"start: {keys[0]} differs from the model's own, and would be lost. Add "
            f"{entry.name} to `full`."
        )
    return base


def _are_same(first: Tensor, second: Tensor) -> bool:
    """As far as the one with fewer bits can tell."""
    coarse = min(first.dtype, second.dtype, key=lambda dtype: -torch.finfo(dtype).eps)
    return torch.equal(first.to(coarse), second.to(coarse))
