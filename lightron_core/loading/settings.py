"""transformers' config object: made from a config.json and overrides, and written back."""

import dataclasses
import inspect
import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from lightron_core.config.yaml_reader import read_yaml
from lightron_core.errors import LightronError, suggest
from lightron_core.model.family import Family
from lightron_core.model.spec import refusal

_ALWAYS_KNOWN = {
    "model_type",
    "head_dim",
    "rope_theta",
    "rope_scaling",
    "torch_dtype",
    "per_layer_config",
}
# Keys of no config class that transformers obeys all the same, each with its harmless value.
_OBEYED = {"quantization_config": None, "is_causal": True}
# These are counted through, so a huge one would take long before anything noticed its size.
_MOST = {
    **dict.fromkeys(["num_hidden_layers", "num_attention_heads", "head_dim"], 4096),
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], 1 << 16),
}
_ROPE_KEYS = {"rope_parameters", "rope_scaling", "rope_theta", "rope_local_base_freq"}
_ORIGINAL = "original_max_position_embeddings"
_ROPE_SETTINGS = {
    "default": ("rope_type", "type", "rope_theta", "partial_rotary_factor"),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", _ORIGINAL),
    "yarn": (
        *("factor", "attention_factor", "beta_fast", "beta_slow"),
        *("mscale", "mscale_all_dim", "truncate", _ORIGINAL),
    ),
}
_WINDOW_KEYS = {"num_hidden_layers", "use_sliding_window", "sliding_window", "max_window_layers"}


def _config_class(family: Any, values: dict[str, Any], folder: Path | None, trusted: bool) -> Any:
    import transformers

    if isinstance(family, str) and family in transformers.CONFIG_MAPPING:
        return transformers.CONFIG_MAPPING[family]
    if "auto_map" not in values:
        hint = suggest(family, transformers.CONFIG_MAPPING.keys())
        hint = hint if hint.endswith("?") else "`lightron plugins` lists Lightron's own families."
        raise LightronError(f"model.config.model_type: transformers has no {family!r}. {hint}")
    if not trusted:
        raise LightronError(
            f"model.name: a {family} needs Python code from its repository. Read that code, and "
            "set `model.trust_remote_code: true` to run it."
        )
    return type(transformers.AutoConfig.from_pretrained(folder, trust_remote_code=True))


def make_config(
    values: dict[str, Any],
    overrides: dict[str, Any],
    folder: Path | None,
    trusted: bool,
    own: Family | None,
) -> Any:
    family = overrides.get("model_type", values.get("model_type"))
    kind: Any = (own and own.config_class) or _config_class(family, values, folder, trusted)
    fields = {field.name: field for field in dataclasses.fields(kind)}
    known = {*fields, *kind.attribute_map, *kind.attribute_map.values(), *_ALWAYS_KNOWN}
    known |= _keys_read_by(kind)
    for key, value in overrides.items():
        if key not in known and not (key in values and (value is None or not own)):
            raise LightronError(
                f"model.config.{key}: {family} has no such key. {suggest(key, known)}"
            )
    values, overrides = (
        {kind.attribute_map.get(k, k): _with_floats(v) for k, v in each.items()}
        for each in (values, overrides)
    )
    merged = _merge(values, overrides)
    for key, value in merged.items():
        if key in _OBEYED and value not in (None, {}, _OBEYED[key]):
            raise LightronError(
                f"model.name: its config.json sets {key} to {value!r:.60}, which Lightron's "
                f"{family} does not implement. If it is safe to ignore, say so with "
                f"`model.config: {{{key}: null}}`."
            )
        wanted = type(fields[key].default) if key in fields else None
        if isinstance(value, str) and wanted in (int, float, bool):  # a number in quotation marks
            value = merged[key] = read_yaml(value, f"model.config.{key}").value
        if type(value) is int and wanted is float:
            merged[key] = float(value)
        _check_size(key, value, kind.attribute_map)
    try:
        config = kind(**{**(own.defaults(merged) if own else {}), **merged})
    except Exception as error:  # transformers validates with errors of many kinds
        cause = " ".join(str(error.__cause__ or error).split())
        raise LightronError(f"model.config: {cause}") from None
    if own:
        _check_rope_keys(config, overrides.get("rope_parameters") or overrides.get("rope_scaling"))
    config.name_or_path = str(folder or "")
    return config


def _keys_read_by(kind: type) -> set[str]:
    """Keys that are no fields of a config class, but that it takes from its other arguments."""
    with suppress(OSError, TypeError):
        return set(
            re.findall(r'kwargs\.(?:pop|get|setdefault)\(\s*"(\w+)"', inspect.getsource(kind))
        )
    return set()


def _check_rope_keys(config: Any, given: Any) -> None:
    """A user's key without effect is a mistake. One in a model's own file is not."""
    kind = getattr(config, "rope_parameters", None) and config.rope_parameters.get("rope_type")
    if isinstance(given, dict) and kind in _ROPE_SETTINGS:
        extra = getattr(config, "ignore_keys_at_rope_validation", None) or ()
        if unknown := set(given) - {*_ROPE_SETTINGS["default"], *_ROPE_SETTINGS[kind], *extra}:
            raise refusal(config, "rope_parameters", f"no {min(unknown)} with this rope_type")


def _with_floats(value: Any) -> Any:
    """JSON has no infinity, so transformers writes it as {"__float__": "Infinity"}."""
    if isinstance(value, list):
        return list(map(_with_floats, value))
    if not isinstance(value, dict):
        return value
    if len(value) == 1 and value.get("__float__") in ("Infinity", "-Infinity", "NaN"):
        return float(value["__float__"])
    return {key: _with_floats(inner) for key, inner in value.items()}


def _check_size(key: str, value: Any, aliases: dict[str, str]) -> None:
    limits = [most for name, most in _MOST.items() if key in (name, aliases.get(name))]
    limit = min(limits, default=1 << 40 if key.endswith("_size") else None)
    if limit and isinstance(value, int) and value > limit:
        raise LightronError(
            f"model.config.{key}: found {value:,}, but the limit is {limit:,}. No machine has the "
            "memory for such a model."
        )


def _merge(values: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Apply `overrides`, also where the file says the same thing in other keys."""
    merged = {k: v for k, v in (values | overrides).items() if k != "model_type"}
    if _WINDOW_KEYS & set(overrides) and "layer_types" not in overrides:
        kinds = merged.pop("layer_types", None)
        layers = merged.get("num_hidden_layers")
        # Where the kinds do not follow from the window's keys, the file's own still hold.
        if kinds and len(kinds) == layers and "use_sliding_window" not in merged:
            merged["layer_types"] = kinds
    if isinstance(values.get("text_config"), dict) and overrides.get("text_config"):
        merged["text_config"] = _merge(values["text_config"], overrides["text_config"])
        merged["text_config"] |= {
            k: v for k, v in values["text_config"].items() if k == "model_type"
        }
    rope: dict[str, Any] = {}
    for layer in (values, overrides):
        scaling = layer.get("rope_parameters") or layer.get("rope_scaling") or {}
        if not isinstance(scaling, dict) or any(isinstance(v, dict) for v in scaling.values()):
            return merged  # one set for each kind of layer: transformers' own business
        if {"rope_parameters", "rope_scaling"} & set(layer):
            rope = {k: v for k, v in rope.items() if k == "rope_theta"} | scaling
        if layer.get("rope_theta") and "rope_theta" not in scaling:
            rope["rope_theta"] = layer["rope_theta"]
    if rope and not merged.get("rope_local_base_freq"):
        merged = {k: v for k, v in merged.items() if k not in ("rope_theta", "rope_scaling")}
        merged["rope_parameters"] = rope
    return merged


def portable_config(source: Any, stored: dict[str, Any]) -> dict[str, Any]:
    """The values of a ModelSource's config.json, for every reader of its own file, `stored`."""
    config, overrides = source.config, source.overrides
    rope = getattr(config, "rope_parameters", None) or {}
    has_plain_rope = source.family and "rope_theta" in rope
    if stored and not has_plain_rope and all(value is None for value in overrides.values()):
        return {key: value for key, value in stored.items() if key not in overrides}
    values = json.loads(config.to_json_string(use_diff=True))
    changed = {*overrides, *(_ROPE_KEYS if _ROPE_KEYS & set(overrides) else ())}
    for key, value in stored.items():
        name = config.attribute_map.get(key, key)
        if name not in values and not {key, name} & changed:
            values[key] = value  # a key of an older release
        elif name in values:
            same = _with_floats(values[name]) == _with_floats(value)
            values[key] = value if same else values[name]
    if has_plain_rope:
        values["rope_theta"] = rope["rope_theta"]
        if "rope_scaling" not in stored or "rope_scaling" in changed:
            values["rope_scaling"] = None if rope["rope_type"] == "default" else rope
    if not values.get("quantization_config"):
        values.pop("quantization_config", None)
    return values


def position_limit(config: Any) -> int | None:
    """How many positions a model has, if it learns them rather than rotates."""
    text = config.get_text_config()
    rotates = getattr(text, "rope_parameters", None)
    return None if rotates else getattr(text, "max_position_embeddings", None)
