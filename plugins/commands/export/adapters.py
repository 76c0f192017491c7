"""Whether peft can load a run's adapters over the model that the run names."""

import re

from lightron_core.api import LightronError, as_path
from lightron_core.api.tools import Checkpoint, ModelOptions, checkpoint_in

_ONLY_FOR_TRAINING = re.compile("drop|loss|use_cache|initializer|quantization_config|text_config")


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
