"""Makes the model that a config describes, on the meta device."""

import torch

from lightron_core.config.training import TrainingOptions
from lightron_core.engine.stack import Stack
from lightron_core.engine.trainer import declare_layout
from lightron_core.errors import LightronError, suggest
from lightron_core.loading.quantised import stored_codecs
from lightron_core.loading.settings import position_limit
from lightron_core.loading.source import ModelSource
from lightron_core.model import gpu
from lightron_core.model.base import Model
from lightron_core.model.decoder import Decoder
from lightron_core.model.family import FAMILIES, Family
from lightron_core.model.spec import Unsupported

PRECISIONS = {"bf16": torch.bfloat16, "fp32": torch.float32, "fp64": torch.float64}


def build_model(
    training: TrainingOptions, source: ModelSource, device: torch.device, stack: Stack
) -> tuple[Model, list[str]]:
    """The model, and warnings about what it will not do."""
    default = torch.bfloat16 if gpu.has_bf16(device) else torch.float32
    dtype = PRECISIONS.get(training.precision, default)
    warnings = []
    model: Model | None = None
    reason = f"Lightron has no family for {source.config.model_type}."
    if source.family:
        try:
            model = _build_decoder(source, source.family, dtype, stack)
        except Unsupported as error:
            warnings.append(f"{error} So the model runs through transformers' own module")
            reason = str(error)
    elif source.config.model_type in FAMILIES.installed():
        reason = "model.family asks for that, or the run's adapters were made for that module."
    if model is None:
        _check_last_resort(source, stack, training.seq_length, reason)
        warnings += source.last_resort.warnings()
        model = source.last_resort.build_whole(dtype, device, source.options.trust_remote_code)
    _freeze(model, source.options.frozen)
    published = source.quantisation if source.options.pretrained else {}
    model.stored_codecs = lambda: stored_codecs(model, source.quantised_weights(), published)
    if source.options.processor and not source.has_tower:
        warnings.append("model.processor changes only the export, since the tower is not built")
    return model.double() if dtype == torch.float64 else model, warnings


def _build_decoder(
    source: ModelSource, family: Family, dtype: torch.dtype, stack: Stack
) -> Decoder:
    spec = family.spec()
    rate = source.options.router_bias_rate
    if rate and not spec.sparse_layers:
        raise LightronError("model.router_bias_rate: this model has no experts to balance.")
    decoder = family.build(spec.changed(router_bias_rate=rate), dtype)
    decoder.family, decoder.naming = family, family.naming
    if (norm := family.final_norm(spec)) is not None:
        decoder.add_last("norm", norm)
    decoder.lm_head.real_vocab = source.real_vocab
    if decoder.is_plain:
        return decoder
    # What splits the sequence is checked module by module, once it has wrapped the model.
    splitting = declare_layout(stack).plugins_splitting("sequence")
    for plugin in stack.plugins:
        if plugin.needs_seams and not plugin.reads_declarations and plugin not in splitting:
            raise plugin.error(
                f"knows only the blocks of llama and mixtral, and {source.config.model_type} has "
                "others. A plugin that handles them sets `reads_declarations`."
            )
    return decoder


def _check_last_resort(source: ModelSource, stack: Stack, seq_length: int, reason: str) -> None:
    family = source.config.model_type
    lack = f"does not support this {family}, which runs through transformers' own module. {reason}"
    for plugin in stack.plugins:
        if plugin.needs_seams:
            trusted = source.options.trust_remote_code
            has_none = source.family is None and family not in FAMILIES.installed()
            nearest = source.last_resort.nearest_family(trusted) if has_none else ""
            advice = "`lightron plugins` lists the families; any model can be split by rows."
            raise plugin.error(" ".join(filter(None, [lack, nearest, advice])))
    if source.options.router_bias_rate:
        raise LightronError(f"model.router_bias_rate: {lack}")
    if (limit := position_limit(source.config)) and seq_length > limit:
        raise LightronError(
            f"training.seq_length: found {seq_length}, but this {family} has only "
            f"{limit} positions."
        )


def _freeze(model: Model, patterns: list[str]) -> None:
    named = dict(model.named_parameters())
    for pattern in patterns:
        if not (matching := model.parameters_matching(pattern)):
            words = {word for name in named for word in name.split(".") if not word.isdigit()}
            raise LightronError(
                f"model.frozen: no parameter matches {pattern!r}. {suggest(pattern, words)}"
            )
        for name in matching:
            named[name].requires_grad_(False)
