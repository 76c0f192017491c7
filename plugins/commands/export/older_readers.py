"""What transformers 4, and the servers built on it, need of a model's small files."""

import json

from lightron_core.api.tools import as_json

_EXPERT_COUNTS = ("num_experts", "num_local_experts")


def for_older_readers(files: dict[str, bytes]) -> dict[str, bytes]:
    """The files with what transformers 4 needs, in forms that 5 reads too."""
    files = dict(files)
    if "config.json" in files:
        config = json.loads(files["config.json"])
        if counts := [config[key] for key in _EXPERT_COUNTS if key in config]:
            config = dict.fromkeys(_EXPERT_COUNTS, counts[0]) | config
        files["config.json"] = as_json(config)
    if "tokenizer_config.json" in files:
        settings = json.loads(files["tokenizer_config.json"])
        if settings.get("tokenizer_class") == "TokenizersBackend":
            settings["tokenizer_class"] = "PreTrainedTokenizerFast"
        if isinstance(settings.get("extra_special_tokens"), list):
            settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
        files["tokenizer_config.json"] = as_json(settings)
    return files
