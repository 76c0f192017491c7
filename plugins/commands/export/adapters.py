"""Whether peft can load a run's adapters over the model that the run names."""

import re
from typing import Any

from lightron_core.api import LightronError, as_path
from lightron_core.api.tools import (
    Checkpoint,
    CheckpointWeights,
    ModelOptions,
    Origin,
    checkpoint_in,
)

_ONLY_FOR_TRAINING = re.compile("drop|loss|use_cache|initializer|quantization_config|text_config")
_NOT_LINEAR = re.compile(
    r"\.(gate|router|c_attn|c_fc|c_proj)\."
)  # in transformers: routers, and GPT-2's


def check_that_peft_has_all(checkpoint: Checkpoint) -> None:
    if biases := [name for name in checkpoint.manifest["added"] if name.endswith(".score_bias")]:
        raise LightronError(
            f"--adapter: the run trained the router's bias {biases[0]}, for which transformers has "
            "no place. Export the merged model, which keeps it in a file of its own."
        )


def unlike_its_base(checkpoint: Checkpoint) -> list[str]:
    """Why an adapter would compute something else on the model that `model.name` gives peft."""
    manifest = checkpoint.manifest
    options = ModelOptions.model_validate(manifest["config"]["model"])
    if not options.pretrained:
        return ["the run began from random weights"]
    reasons = list(manifest["base_changes"] or ())
    if manifest["base_changes"] is None and checkpoint_in(as_path(str(options.name))):
        reasons.append(f"{options.name} is a run, which peft cannot load")
    keys = [*options.config, *options.config.get("text_config", ())]
    if changed := [key for key in keys if not _ONLY_FOR_TRAINING.search(key)]:
        reasons.append(f"model.config sets {', '.join(changed)}")
    return reasons


def bitsandbytes_settings(checkpoint: Checkpoint) -> dict[str, Any] | None:
    """If the run has rounded its base: the BitsAndBytesConfig that gives the same values, if any.

    bitsandbytes quantises only linear layers, and its blocks run on from one row into the next.
    """
    manifest = checkpoint.manifest
    if not manifest["is_base_rounded"]:
        return None
    weights = CheckpointWeights(checkpoint, checked=True)
    shapes = [weights.shapes[name] for name in weights.quantised]
    is_nf4 = all((codec.name, codec.block) == ("nf4", 64) for codec in weights.quantised.values())
    has_whole_blocks = all(len(shape) == 2 and shape[1] % 64 == 0 for shape in shapes)
    is_linear = not any(_NOT_LINEAR.search(name) for name in weights.quantised)
    matrices = {name for name, shape in weights.shapes.items() if len(shape) == 2}
    others = matrices - set(weights.quantised) - set(manifest["added"])
    skipped = {manifest["renamed"].get(name, name) for name in others}
    if not (is_nf4 and has_whole_blocks and is_linear) or None in skipped:
        return None
    modules = {"lm_head", *(name.removesuffix(".weight") for name in skipped)}
    origin = Origin.of(checkpoint)
    carried = origin.carried.items() if origin else ()  # as a tower that the run has not used
    modules |= {key.removesuffix(".weight") for key, each in carried if len(each.shape) == 2}
    return {
        "quant_method": "bitsandbytes",
        "load_in_4bit": True,
        "bnb_4bit_quant_type": "nf4",
        "bnb_4bit_compute_dtype": "bfloat16" if manifest["precision"] == "bf16" else "float32",
        "llm_int8_skip_modules": sorted(modules),
    }
