"""Adapters in peft's format. It has no place for those of experts, or of a part of a matrix."""

import json
from functools import partial
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from lightron_core import Box, Context, Export, LazyTensor, Model, Plugin, name_matches

_PREFIX = "base_model.model."
_OTHER_METHODS = ("use_rslora", "use_dora", "rank_pattern", "alpha_pattern", "lora_bias")


def _peft_key(plugin: Plugin, name: str, renamed: dict[str, str | None]) -> str:
    """`renamed` has transformers' names where they differ."""
    module, _, own = name.replace("transposed_lora", "lora").partition(".lora_")
    base = f"{module}.weight" if own else name
    if not (theirs := renamed.get(base, base)) or "_lora_" in base:
        raise plugin.error(
            f"peft has no place for {name}, since transformers joins that matrix with others. "
            "Export the merged model."
        )
    return _PREFIX + (f"{theirs.removesuffix('.weight')}.lora_{own}" if own else theirs)


def write_adapter(plugin: Plugin, export: Export, adapters: dict[str, LazyTensor]) -> None:
    options = plugin.options
    full = {
        n: t for n, t in export.tensors.items() if any(name_matches(n, p) for p in options.full)
    }
    keys = {name: _peft_key(plugin, name, export.renamed) for name in adapters | full}

    def modules(names: dict[str, LazyTensor], words: int) -> list[str]:
        return sorted({keys[n].removeprefix(_PREFIX).rsplit(".", words)[0] for n in names})

    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": export.base_model,
        "r": options.rank,
        "lora_alpha": options.alpha,
        "lora_dropout": options.dropout,
        "target_modules": modules(adapters, 2),
        "modules_to_save": modules(full, 1) or None,
        "fan_in_fan_out": any("transposed_lora" in name for name in adapters),
    }
    export.tensors = {keys[name]: tensor for name, tensor in (adapters | full).items()}
    export.weights_name = "adapter_model"
    export.files["adapter_config.json"] = json.dumps(config, indent=2).encode()


def read_adapter(plugin: Plugin, ctx: Context, model: Model, folder: Path) -> None:
    """Have each rank read its own part of every trained parameter that the folder has."""
    file = folder / "adapter_model.safetensors"
    options = plugin.options
    try:
        config = json.loads((folder / "adapter_config.json").read_text(encoding="utf-8-sig"))
        with safe_open(file, "pt") as stored:
            shapes = {key: tuple(stored.get_slice(key).get_shape()) for key in list(stored.keys())}
    except (OSError, ValueError, SafetensorError) as error:
        raise plugin.error(f"start: {folder} is no peft folder: {error}") from None
    if key := next(filter(config.get, _OTHER_METHODS), None):
        raise plugin.error(f"start: {folder} sets {key}, which is not plain LoRA.")
    if (theirs := (config.get("r"), config.get("lora_alpha"))) != (options.rank, options.alpha):
        raise plugin.error("start: set `rank: {}, alpha: {}`, as {} has.".format(*theirs, folder))

    renamed = model.naming.renamed({e.name: e.shape for e in ctx.ledger}) if model.naming else {}
    targets = config.get("target_modules")
    full = config.get("modules_to_save")
    advice = f"Its targets are {targets}, and it trains {full or 'nothing'} in full."
    for entry in (entry for entry in ctx.ledger if entry.trainable):
        key = _peft_key(plugin, entry.name, renamed)
        if (shape := shapes.pop(key, None)) == entry.shape:
            entry.first_values = partial(_read_box, file, key)
        elif shape or entry.declaration.added:
            raise plugin.error(
                f"start: {folder} has no {key} of shape {list(entry.shape)}. {advice}"
            )
    if unused := [key for key in shapes if ".base_layer." not in key]:
        raise plugin.error(f"start: {unused[0]} would be lost. {advice}")


def _read_box(file: Path, key: str, box: Box) -> Tensor:
    with safe_open(file, "pt") as stored:
        return stored.get_slice(key)[box.slices]
