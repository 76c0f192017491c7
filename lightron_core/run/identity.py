"""What makes a run the run that it is, and how a checkpoint's differs from a config's."""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from lightron_core.config import Config
from lightron_core.data.opening import CorpusFacts
from lightron_core.engine.stack import Stack
from lightron_core.loading.weights import FirstWeights

Identity = dict[str, Any]
# Keys of transformers' configs that do not change what is trained, at any depth.
_INCIDENTAL = {
    *("_name_or_path", "transformers_version", "architectures", "auto_map", "dtype", "torch_dtype"),
    *("use_cache", "bos_token_id", "eos_token_id", "output_attentions", "output_hidden_states"),
    *("return_dict", "id2label", "label2id", "problem_type"),
}


def _as_json(values: Any) -> Any:
    return json.loads(json.dumps(values, default=str))


def _meant(values: Any) -> Any:
    if not isinstance(values, dict):
        return values
    return {key: _meant(value) for key, value in values.items() if key not in _INCIDENTAL}


def of_model(weights: FirstWeights) -> Identity:
    family = weights.source.family
    model = {
        "config": _meant(weights.source.config.to_dict()),
        "token_inputs": dict(family.token_inputs()) if family else {},
        "first_weights": weights.fingerprint(),
        "router_bias_rate": weights.source.options.router_bias_rate,
        "processor": (weights.source.has_tower and weights.source.options.processor) or None,
    }
    return {"model": _as_json(model)}


def of_teacher(weights: FirstWeights | None) -> Identity:
    model = of_model(weights)["model"] if weights else {}
    return {"teacher": model.get("first_weights"), "teacher_config": model.get("config")}


def of_data(data: CorpusFacts | None) -> Identity:
    dataset, phases = (data.identity, data.phases) if data else ({}, {})
    return {"dataset": _as_json(dataset), "phases": _as_json(phases)}


def of_plugins(stack: Stack) -> Identity:
    return {"plugins": _as_json(stack.model_changes())}


def of_method(config: Config) -> Identity:
    return {
        "objective": config.objective.name,
        "optimizer": config.optimizer.name,
        "training": config.training.model_dump(include={"seed", "global_batch_size", "seq_length"}),
    }


def has_same_plugins(manifest: dict[str, Any], stack: Stack) -> bool:
    """Of those that change the model."""
    stored, now = manifest["identity"]["plugins"], _as_json(stack.model_changes())
    return bool(stored.keys() == now.keys() and stored == _known_to(stored, now))


def differences(old: Any, new: Any, path: str = "") -> Iterator[tuple[str, Any, Any]]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from differences(old.get(key), new.get(key), f"{path}.{key}".lstrip("."))
    elif old != new:
        yield path, old, new


def changes_since(manifest: dict[str, Any], now: Identity) -> dict[str, tuple[Any, Any]]:
    """By key: the checkpoint's value and the present one, wherever they mean something else."""
    # A checkpoint that does not have the teacher's config is taken to agree.
    stored = {"teacher_config": now["teacher_config"]} | manifest["identity"]
    if not (stored["dataset"] and now["dataset"]):  # a program passed one side's examples
        stored |= {key: now[key] for key in ("dataset", "training", "phases")}
    stored, now = _up_to(manifest["step"], stored), _up_to(manifest["step"], now)
    configs = _comparable(stored["model"]["config"], now["model"]["config"])
    teachers = _comparable(stored["teacher_config"], now["teacher_config"])
    for side, config, teacher in zip((stored, now), configs, teachers, strict=True):
        side |= {"model": side["model"] | {"config": config}, "teacher_config": teacher}
    inputs = stored["model"].setdefault("token_inputs", {})
    now["model"]["token_inputs"] = _known_to(inputs, now["model"]["token_inputs"])
    plugins = now["plugins"].items()
    now["plugins"] = {name: _known_to(stored["plugins"].get(name), own) for name, own in plugins}
    return {path: (old, new) for path, old, new in differences(stored, now)}


def _up_to(step: int, identity: Identity) -> Identity:
    """`identity` without the phases that have not begun yet, since those may change."""
    phases = identity["phases"].items()
    return identity | {"phases": {f"from step {n}": each for n, each in phases if int(n) <= step}}


def _known_to(old: Any, new: Any) -> Any:
    """`new` without what differs only because a library or a plugin has gained or lost a key."""
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return new
    return {key: _known_to(value, new.get(key, value)) for key, value in old.items()}


def _comparable(stored: Any, now: Any) -> tuple[Any, Any]:
    """A stored config that differs is read again, as another release may have spelled it."""
    stored, now = _meant(stored), _meant(now)
    if stored != _known_to(stored, now):
        from transformers import CONFIG_MAPPING

        with suppress(Exception):  # transformers validates with errors of many kinds
            config = CONFIG_MAPPING[stored["model_type"]].from_dict(_as_json(stored))
            stored = _known_to(stored, _as_json(config.to_dict()))
    return stored, _known_to(stored, now)
