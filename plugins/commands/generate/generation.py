"""Text from a run or a model, by `Engine.sample`."""

import json
import tempfile
from collections.abc import Mapping, Sequence
from typing import Any

from lightron_core import Config, Engine, parse_config
from lightron_core.api import LightronError, as_path
from lightron_core.api.parallel import Plugin, hookimpl
from lightron_core.api.tools import (
    ModelOptions,
    Stack,
    World,
    checkpoint_in,
    default_ranks,
    dry_run,
    resolve_model,
    run_ranks,
)
from lightron_plugins.commands.export.exporting import plugins_of


class FrozenMatrices(Plugin):
    """Nothing is trained here, and a frozen matrix needs no copy in fp32."""

    reads_declarations = True

    @hookimpl
    def wrap_model(self, ctx: Any) -> None:
        for entry in ctx.ledger:
            if len(entry.shape) > 1 and not entry.declaration.added:
                entry.parameter.requires_grad_(False)


def config_for(
    name: str, stack: list[Any], trust_remote_code: bool, trusted: Sequence[str], sees: bool = False
) -> Config:
    model: dict[str, Any] = {"name": name, "trust_remote_code": trust_remote_code}
    dataset: dict[str, Any] = {"fetch_images": True}  # the user has typed any URL
    own_plugins, has_tower = [], sees
    if checkpoint := checkpoint_in(as_path(name)):
        settings = json.loads((checkpoint.model_folder / "config.json").read_bytes())
        if any("SequenceClassification" in each for each in settings.get("architectures") or ()):
            raise LightronError(f"{name} scores text, as a reward model does, and writes none.")
        stored = checkpoint.manifest["config"]
        model["router_bias_rate"] = stored["model"].get("router_bias_rate", 0.0)
        dataset["chat_template_kwargs"] = stored["dataset"].get("chat_template_kwargs", {})
        # A plugin that may have served the teacher alone is needed only if it has left codes.
        is_encoded = bool(checkpoint.manifest["codecs"])
        theirs = Stack(plugins_of(checkpoint, trusted))
        own_plugins = theirs.choices(lambda plugin: is_encoded or not plugin.changes_teacher)
        model["frozen"] = stored["model"]["frozen"] if is_encoded else []
        has_tower |= checkpoint.manifest["has_tower"]
    model["tower"] = has_tower
    plugins = [*own_plugins, f"{__name__}:{FrozenMatrices.__name__}", *stack]
    training = {"seq_length": 1, "global_batch_size": 1}
    return parse_config(
        {"model": model, "dataset": dataset, "plugins": plugins, "training": training}
    )


def as_record(
    options: ModelOptions,
    prompt: str,
    chat: bool | None,
    system: str | None,
    images: Sequence[str] = (),
) -> Any:
    """The prompt as a question, if the model has a chat template, or else as text."""
    if system and chat is False:
        raise LightronError("--system: a system prompt needs the chat template.")
    try:
        source = resolve_model(options.model_copy(update={"tower": "auto"}))
    except LightronError as error:  # this command has flags in the place of a config's keys
        advice = "set `model.trust_remote_code: true`", "add --trust-remote-code"
        raise LightronError(str(error).replace(*advice)) from None
    if images and not source.processor:
        raise LightronError(f"--image: {options.name} reads no pictures.")
    if not (tokenizer := source.tokenizer):
        raise LightronError(f"{options.name} has no tokenizer, so it cannot read a prompt.")
    has_template = bool(tokenizer.full.chat_template)
    if (chat or system) and not has_template:
        flag = "--chat" if chat else "--system"
        raise LightronError(f"{flag}: {options.name} has no chat template.")
    pictures = {"images": list(images)} if images else {}
    if images and "<image>" not in prompt:
        prompt = "<image>" * len(images) + prompt
    if has_template and chat is not False:
        return {"messages": [{"role": "user", "content": prompt}], "system": system, **pictures}
    if images:
        return {"text": prompt, **pictures}
    return {"input_ids": tokenizer.full(prompt).input_ids or tokenizer.end_ids}


def generate(config: Config, ranks: int | None, record: Any, how: Mapping[str, Any]) -> str:
    with tempfile.TemporaryDirectory() as scratch:
        config = config.changed(output_dir=scratch)
        ranks = ranks or default_ranks(config)
        dry_run(config, resolve_model(config.model), ranks)
        return run_ranks(_on_a_rank, ranks, config, record, how)[0]


def _on_a_rank(world: World, config: Config, record: Any, how: Mapping[str, Any]) -> str:
    with Engine(config, world) as engine:
        return engine.sample([record], **how)[0][0].text or ""
