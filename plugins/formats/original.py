"""Translates the JSON configs of the original Lightron, which have a `distributed` section."""

import os
from pathlib import Path
from typing import Any, Literal

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt

from lightron_core import parse_config
from lightron_core.api import ConfigFormat, LightronError, Options, validate

_PLUGINS = {"tp": "tp", "cp": "cp-ulysses", "ep": "ep", "pp": "pp", "dp": "fsdp2"}
_RENAMED_MODELS = {"gpt2": "openai-community/gpt2"}


class _Distributed(Options):
    tp_size: PositiveInt = 1
    dp_size: PositiveInt = 1
    pp_size: PositiveInt = 1
    cp_size: PositiveInt = 1
    ep_size: PositiveInt = 1
    engine: Literal["1f1b", "afab"] = "1f1b"


class _Model(Options):
    name: str
    moe_num_experts: PositiveInt = 1
    moe_topk: PositiveInt = 2
    moe_layer_freq: PositiveInt = 2


class _Dataset(Options):
    name: str
    split: str = "train"
    num_workers: NonNegativeInt = 0


class _Training(Options):
    micro_batch_size: PositiveInt
    gradient_accumulation_steps: PositiveInt = 1
    seq_length: PositiveInt
    learning_rate: NonNegativeFloat
    weight_decay: NonNegativeFloat = 0.01
    total_steps: PositiveInt
    log_interval: PositiveInt = 10
    max_samples: PositiveInt | None = None
    seed: int = 42


class _Original(Options):
    distributed: _Distributed
    model: _Model
    dataset: _Dataset
    training: _Training


class Original(ConfigFormat):
    """The original Lightron's JSON, with a `distributed` section."""

    def recognises(self, values: dict[str, Any]) -> bool:
        return "distributed" in values and "plugins" not in values

    def translate(self, values: dict[str, Any], path: Path) -> dict[str, Any]:
        return _translate(values, path)


def _translate(values: dict[str, Any], path: Path) -> dict[str, Any]:
    old = validate(_Original, values, str(path))
    names = [f"{short}_size" for short in _PLUGINS]
    environment = {name: value for name in names if (value := os.environ.get(name.upper()))}
    sizes = validate(
        _Distributed,
        old.distributed.model_dump() | environment,
        lambda keys: f"environment variable {str(keys[0]).upper()}",
    ).model_dump()
    training = old.training.model_dump()
    accumulation, max_samples = map(training.pop, ["gradient_accumulation_steps", "max_samples"])
    rows = old.training.micro_batch_size * accumulation * sizes["dp_size"]
    # "All forward, all backward" is GPipe's schedule.
    options = {"pp": {"schedule": "gpipe"}} if old.distributed.engine == "afab" else {}
    return {
        "output_dir": f"runs/{path.stem}",
        "plugins": [
            {plugin: {"size": size, **options.get(plugin, {})}}
            for short, plugin in _PLUGINS.items()
            if (size := sizes[f"{short}_size"]) > 1
        ],
        "model": _model(old.model, old.training.seq_length),
        "dataset": old.dataset.model_dump() | {"max_samples": max_samples},
        "training": training | {"global_batch_size": rows, "lr_schedule": "constant"},
    }


def _model(old: _Model, seq_length: int) -> dict[str, Any]:
    from lightron_core.api.tools import resolve_model

    name = old.name if Path(old.name).exists() else _RENAMED_MODELS.get(old.name, old.name)
    lender = resolve_model(parse_config({"model": {"name": name}}).model).config
    try:
        hidden, heads = lender.hidden_size, lender.num_attention_heads
        ffn = getattr(lender, "intermediate_size", None) or getattr(lender, "n_inner", None)
        config = {
            "model_type": "llama",
            "vocab_size": lender.vocab_size,
            "hidden_size": hidden,
            "intermediate_size": ffn or 4 * hidden,
            "num_hidden_layers": lender.num_hidden_layers,
            "num_attention_heads": heads,
            "num_key_value_heads": getattr(lender, "num_key_value_heads", None) or heads,
            "max_position_embeddings": seq_length,
        }
    except AttributeError as error:
        raise LightronError(f"model.name: {name} has no {error.name} to lend.") from None
    if old.moe_num_experts > 1:
        # The llama-style family that can mix dense and sparse layers.
        config |= {
            "model_type": "qwen3_moe",
            "num_experts": old.moe_num_experts,
            "num_experts_per_tok": old.moe_topk,
            "decoder_sparse_step": old.moe_layer_freq,
            "moe_intermediate_size": config["intermediate_size"],
            "norm_topk_prob": True,
        }
    return {"config": config, "tokenizer": name}
