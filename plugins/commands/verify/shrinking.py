"""Makes a config small enough for a laptop, and keeps what makes it awkward to split."""

import math
from typing import Any

from lightron_core import Config
from lightron_core.api import LightronError
from lightron_core.api.learning import make_objective
from lightron_core.api.tools import ModelOptions, ModelSource, dry_run, resolve_model

SMALL_MODEL = 2_000_000
_WIDTHS = {
    "vocab_size": 96,
    "intermediate_size": 40,
    "moe_intermediate_size": 16,
    "n_inner": 40,
    "shared_expert_intermediate_size": 24,
}


def _smaller(value: int, floor: int, period: int) -> int:
    """The least number from `floor` on with the same remainder by `period`, or else `value`."""
    return min(value, floor + (value - floor) % period)


def shrink_step(config: Config, ranks: int, row_sharers: int) -> Config:
    training = config.training
    at_once = row_sharers * min(training.micro_batch_size, 4)
    least = 96 if config.model.tower is True else 40  # a small picture of Gemma 4's has 70 tokens
    changes = {
        "seq_length": _smaller(training.seq_length, least, 2 * ranks),
        "micro_batch_size": min(training.micro_batch_size, 4),
        "global_batch_size": _smaller(training.global_batch_size, 6 * at_once, at_once),
    }
    return config.changed(training=changes)


def shrink_model(config: Config, source: ModelSource, ranks: int) -> Config:
    """Head counts, ties and experts stay, and so does each width's remainder by the ranks."""
    if source.is_wrapper and not source.family:
        raise LightronError(
            f"a {source.config.model_type} cannot be shrunk. Verify it with --full."
        )
    layers = source.config.get_text_config().num_hidden_layers
    period = math.gcd(ranks, 8)
    # As few layers as the stack takes, with the same remainder: a split given by hand keeps all.
    for count in [*range(_smaller(layers, 4, period), layers, period), layers]:
        smaller = config.changed(model=_shrunk(source, count, ranks, config).model_dump())
        try:
            dry_run(smaller, resolve_model(smaller.model), ranks)
        except LightronError:
            if count == layers:
                raise
        else:
            break
    return smaller


def shrink_teacher(config: Config, ranks: int) -> ModelOptions | None:
    """A small stand-in for the model that the objective names, if it names one."""
    if not (wanted := make_objective(config.objective).second_model) or not wanted.name:
        return None
    teacher = resolve_model(ModelOptions(name=wanted.name))
    student = resolve_model(config.model)
    theirs, ours = (each.config.get_text_config() for each in (teacher, student))
    layers = min(theirs.num_hidden_layers, max(4, ours.num_hidden_layers))
    # First values go by a parameter's name, so with the student's range it could be its twin.
    own = {"vocab_size": ours.vocab_size, "initializer_range": 2 * ours.initializer_range}
    small = _shrunk(teacher, layers, ranks, config, **own)
    # A student that was small already keeps its pictures' size, and so must the teacher.
    is_alike = config.model.tower is not True or small.processor == config.model.processor
    return small if is_alike else None


def _shrunk(source: ModelSource, layers: int, ranks: int, run: Config, **own: Any) -> ModelOptions:
    text = source.config.get_text_config()
    unit = 8 if run.training.precision == "bf16" else 2  # a GPU's kernels take no narrower heads
    changes = _narrower(text, ranks, unit) | _shallower(text, layers) | own
    changes |= source.family.shrunk(layers) if source.family else {}
    for key in ("pad_token_id", "bos_token_id", "eos_token_id"):
        if (token := getattr(text, key, None)) is not None:
            changes[key] = token % changes["vocab_size"] if isinstance(token, int) else 0
    values = _with_text_keys(source, changes)
    update: dict[str, Any] = {"weights": "random", "config": values, "new_tokens": []}
    if run.model.tower is True and source.family:
        tower, processor = source.family.shrunk_tower(changes["hidden_size"])
        update |= {"config": values | dict(tower), "processor": dict(processor), "tower": True}
    return source.options.model_copy(update=update)


def _with_text_keys(source: ModelSource, changes: dict[str, Any]) -> dict[str, Any]:
    """`model.config` with `changes` to the decoder's part."""
    given = source.options.config
    aliases = source.config.get_text_config().attribute_map
    inner = given.get("text_config", {}) if source.is_wrapper else given
    inner = {aliases.get(key, key): value for key, value in (inner | changes).items()}
    return given | {"text_config": inner} if source.is_wrapper else inner


def _shallower(config: Any, count: int) -> dict[str, Any]:
    """A list with an item for each layer ends with a kind that it would otherwise lose."""
    is_derived = isinstance(getattr(type(config), "num_hidden_layers", None), property)
    changes: dict[str, Any] = {} if is_derived else {"num_hidden_layers": count}
    for key, kinds in config.to_dict().items():
        if "layer" in key and isinstance(kinds, list) and len(kinds) == config.num_hidden_layers:
            left_out = [kind for kind in kinds if kind not in kinds[: count - 1]]
            changes[key] = [*kinds[: count - 1], (left_out or kinds[count - 1 :])[0]]
    return changes


def _narrower(config: Any, ranks: int, unit: int) -> dict[str, Any]:
    heads, own = config.num_attention_heads, config.to_dict()  # some configs only derive a key
    changes: dict[str, Any] = {
        key: _smaller(value, max(floor, ranks), ranks)
        for key, floor in _WIDTHS.items()
        if isinstance(value := own.get(key), int) and value
    }
    changes["hidden_size"] = min(config.hidden_size, heads * 2 * unit)
    if head_dim := own.get("head_dim"):
        changes["head_dim"] = unit * (2 if head_dim * heads == config.hidden_size else 3)
    if own.get("sliding_window"):
        changes["sliding_window"] = min(config.sliding_window, 11)
    return changes


def without_dropout(config: Config, source: ModelSource) -> tuple[Config, list[str]]:
    values = source.config.get_text_config().to_dict().items()
    keys = [key for key, value in values if "drop" in key and isinstance(value, float) and value]
    model = {"config": _with_text_keys(source, dict.fromkeys(keys, 0.0))} if keys else {}
    dropping = [choice.name for choice in config.plugins if choice.options.get("dropout")]
    plugins = [
        {each.name: each.options | ({"dropout": 0.0} if each.name in dropping else {})}
        for each in config.plugins
    ]
    return config.changed(model=model, plugins=plugins), keys + dropping
