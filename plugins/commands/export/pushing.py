"""Uploads an export to the hub, with a model card that says how it was made."""

import re
from collections.abc import Container
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import HfApi, ModelCardData
from huggingface_hub.utils import validate_repo_id

from lightron_core import __version__
from lightron_core.api import LightronError, first_line

_SHOWN = "plugins", "model", "objective", "optimizer", "dataset", "training", "phases", "rollouts"
_SECRET_KEY = re.compile(r"(^|_)(key|token|secret|password|headers|credentials)$", re.IGNORECASE)
_PATH = re.compile(r"[/~].*|[^\s<>{}]*/[^\s<>{}]*")
_SECRETS_OF_A_URL = re.compile(r"(?<=://)[^/]*@|\?.*")


def check_repository(name: str) -> None:
    try:
        validate_repo_id(name)
    except ValueError as error:
        raise LightronError(f"--push: {first_line(error)}") from None


def _shareable(value: Any, on_hub: Container[str]) -> Any:
    """Without secrets, the folders of this machine, and the keys that have no value."""
    if isinstance(value, dict):
        kept = {k: v for k, v in value.items() if v is not None and not _SECRET_KEY.search(str(k))}
        return {_shareable(key, on_hub): _shareable(each, on_hub) for key, each in kept.items()}
    if isinstance(value, list):
        return [_shareable(each, on_hub) for each in value]
    if not isinstance(value, str) or value in on_hub:
        return value
    if re.match(r"\w+://", value):
        return _SECRETS_OF_A_URL.sub("", value)
    return Path(value).name if _PATH.fullmatch(value) else value


def _as_code(text: str, language: str = "") -> str:
    """In a fence that nothing in it can end."""
    fence = "`" * max(3, *(len(run) + 1 for run in re.findall("`*", text)))
    return f"{fence}{language}\n{text.rstrip()}\n{fence}"


def model_card(manifest: dict[str, Any], library: str, is_adapter: bool) -> str:
    on_hub = {key.rpartition("@")[0].partition("/")[2] for key in manifest["commits"]}
    config = _shareable({key: manifest["config"].get(key) for key in _SHOWN}, on_hub)
    model, dataset = config["model"], config["dataset"]
    base = model.get("name") if model.get("weights") != "random" else None
    sections = [dataset, *(phase.get("dataset", {}) for phase in config.get("phases", ()))]
    sources = [each for section in sections for each in section.get("mixture") or [section]]
    data = list(dict.fromkeys(str(each["name"]) for each in sources if each.get("name")))
    facts = ModelCardData(
        base_model=base if base in on_hub else None,
        datasets=[name for name in data if name in on_hub] or None,
        library_name=library,
        pipeline_tag="text-generation",
        tags=["lightron", *(["lora"] if is_adapter else [])],
    )
    parts = [
        f"---\n{facts.to_yaml()}\n---",
        f"{'An adapter' if is_adapter else 'A model'} trained with Lightron "
        f"{manifest.get('lightron', __version__)} for {manifest['step']:,} steps.",
        *("## Base", _as_code(base) if base else "It began from random weights."),
        *("## Data", _as_code("\n".join(data)) if data else "A program gave the examples."),
        *("## Config", _as_code(yaml.safe_dump(config, sort_keys=False), "yaml")),
    ]
    return "\n\n".join(parts) + "\n"


def push(folder: Path, name: str, is_public: bool) -> str:
    """Returns the repository's address."""
    api = HfApi()
    try:
        address = api.create_repo(name, private=not is_public, exist_ok=True)
        if not (is_public or api.model_info(address.repo_id).private):
            raise ValueError("it exists and is public; add --public to upload there")
        api.upload_folder(repo_id=address.repo_id, folder_path=folder)
    except Exception as error:  # the hub's client raises many kinds, its transport more
        raise LightronError(
            f"--push: the upload to {name} has failed: {first_line(error).rstrip('.')}. The export "
            f"is whole in {folder}; after `hf auth login`, `hf upload` can send it."
        ) from None
    return str(address)
