"""The family of last resort: any other causal model, trained through transformers' module."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode

from lightron_core.api import LightronError, first_line
from lightron_core.api.family import (
    NO_TARGET,
    PADDING,
    Init,
    LastResort,
    Model,
    Output,
    at_least_fp32,
    declare_existing,
    to_device,
)
from lightron_core.api.learning import Vocabulary
from lightron_core.api.parallel import Batch, Chunk
from lightron_plugins.families.converted import ConvertedWeights
from lightron_plugins.families.foreign_generation import generate_with
from lightron_plugins.families.torch_private import (
    DispatchMode,
    is_saved,
    share_children,
    writes_in_place,
)

aten = torch.ops.aten


class Transformers(LastResort):
    """transformers' own module, for a model that no other family builds."""

    def build_whole(self, dtype: torch.dtype, device: torch.device, trusted: bool) -> Model:
        return ForeignModel(self.config, dtype, device, trusted)

    def warnings(self) -> list[str]:
        return [
            f"{key} is {value}, but transformers' module is trained without its auxiliary losses"
            for key, value in self.text_config.to_dict().items()
            if "loss" in key and isinstance(value, float) and value
        ]

    def convert(self, stored: Any, folder: Path, trusted: bool) -> ConvertedWeights:
        return ConvertedWeights(stored, folder, self.config, trusted)

    @staticmethod
    def in_precision(dtype: torch.dtype, device: torch.device) -> AbstractContextManager[Any]:
        if dtype == torch.bfloat16:
            return torch.autocast(device.type, torch.bfloat16)
        return StayInFp64() if dtype == torch.float64 else nullcontext()


class _InitRecorder(DispatchMode):
    """Notes how transformers would have filled each meta tensor, so that any box can be made."""

    def __init__(self) -> None:
        super().__init__()
        self.inits: dict[torch.UntypedStorage, Init | None] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        target = args[0] if args else None
        if isinstance(target, Tensor) and target.is_meta and writes_in_place(op):
            storage = target.untyped_storage()
            if target.nbytes == storage.nbytes():  # not a part, such as the padding row
                self.inits[storage] = self._init(
                    op.overloadpacket, args[1:], self.inits.get(storage)
                )
        return op(*args, **(kwargs or {}))

    @staticmethod
    def _init(op: Any, given: Sequence[Any], before: Init | None) -> Init | None:
        if any(isinstance(value, Tensor) for value in given):
            return None
        first = given[0] if given else 0.0
        second = given[1] if len(given) > 1 else 1.0
        if op is aten.uniform_:
            return Init((first + second) / 2, (second - first) / 2, "uniform")
        if op is aten.mul_ and before:
            return Init(before.mean * first, before.scale * first, before.distribution)
        fills = {aten.normal_: Init(first, second), aten.fill_: Init(first), aten.zero_: Init()}
        return fills.get(op)


class StayInFp64(TorchFunctionMode):
    """transformers casts to fp32 where it wants more precision, which under fp64 is less."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def widen(value: Any) -> Any:
            return torch.float64 if value is torch.float32 else value

        if func in (Tensor.div, Tensor.__truediv__) and not args[0].is_floating_point():
            args = args[0].double(), *args[1:]
        func = Tensor.double if func is Tensor.float else func
        return func(*map(widen, args), **{k: widen(v) for k, v in (kwargs or {}).items()})


def _to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
    return (
        None if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)
    )


def _check_causal(config: Any) -> None:
    from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES as ENCODERS

    if config.model_type in ENCODERS and not getattr(config, "is_decoder", False):
        raise LightronError(
            f"model: a {config.model_type} attends to later tokens, so it would see its targets. "
            "Choose a causal model, or set `model.config: {is_decoder: true}` if it has that key."
        )


@dataclass
class _WholeLogits:
    logits: Tensor
    targets: Tensor

    def cross_entropy(self, may_defer: bool) -> Tensor:
        return F.cross_entropy(self.logits, self.targets, reduction="sum")

    def normalisers_and_targets(self, temperature: float = 1) -> Tensor:
        logits = self._scored() / temperature
        targets = self.targets[self.targets != NO_TARGET]
        return torch.cat([logits.logsumexp(1, keepdim=True), logits.gather(1, targets[:, None])], 1)

    def map(self, function: Callable[..., Tensor], others: tuple[Any, ...]) -> Tensor:
        pieces = (other.piece(slice(None)) for other in others)
        return function(Vocabulary(), self._scored(), *pieces).flatten()

    def frozen(self) -> Any:
        raise LightronError("objective: its second model must be of one of Lightron's families.")

    def own_slice(self) -> tuple[Tensor, int]:
        return self._scored(), 0

    def _scored(self) -> Tensor:
        return self.logits[self.targets != NO_TARGET]


def _language_parts(inner: Any) -> list[nn.Module]:
    """All of a model for text alone; of one that also sees or hears, what text passes through."""
    if inner.config.get_text_config() is inner.config:
        return [inner]
    parts = inner.get_decoder(), inner.get_input_embeddings(), inner.get_output_embeddings()
    return [part for part in parts if part is not None]


class ForeignModel(Model):
    def __init__(
        self, config: Any, compute_dtype: torch.dtype, device: torch.device, trust_remote_code: bool
    ) -> None:
        from transformers import AutoModelForCausalLM

        super().__init__(config, compute_dtype)
        self._device = device
        # Parameters go to the meta device, while buffers such as RoPE's keep their values.
        with register_module_parameter_registration_hook(_to_meta), _InitRecorder() as recorder:
            try:
                inner = AutoModelForCausalLM.from_config(
                    config, dtype=torch.float32, trust_remote_code=trust_remote_code
                )
            except (ValueError, KeyError, ImportError) as error:
                raise LightronError(
                    f"model: transformers cannot build a causal language model of type "
                    f"{config.model_type}: {first_line(error)}"
                ) from None
        _check_causal(inner.config)
        ends = inner.get_input_embeddings(), inner.get_output_embeddings()
        for module in inner.modules():
            for name, parameter in module.named_parameters(recurse=False):
                init = recorder.inits.get(parameter.untyped_storage())
                dims = tuple(
                    "vocab" if module in ends and not n else "" for n in range(parameter.ndim)
                )
                declare_existing(module, name, dims, init)
            for name, buffer in module.named_buffers(recurse=False):
                if is_saved(module, name):
                    uniform = buffer.numel() and bool((buffer == buffer.flatten()[0]).all())
                    init = Init(float(buffer.flatten()[0])) if uniform else None
                    declare_existing(module, name, ("",) * buffer.ndim, init)
        trained = {p for part in _language_parts(inner) for p in part.parameters()}
        for parameter in set(inner.parameters()) - trained:  # or weight decay would shrink it
            parameter.requires_grad_(False)
        share_children(self, inner)
        vars(self)["inner"] = inner
        lists = [module for module in inner.modules() if isinstance(module, nn.ModuleList)]
        layers: Any = max(
            lists, key=lambda each: sum(p.numel() for p in each.parameters()), default=[]
        )
        self._blocks = dict(enumerate(layers))
        self._weights = sum(parameter.numel() for parameter in inner.parameters())

    def blocks(self) -> dict[int, nn.Module]:
        return self._blocks

    def flops_per_token(self, seq_length: int) -> float:
        return 6.0 * self._weights

    def forward(self, batch: Batch, chunk: Chunk, inputs: Sequence[Tensor]) -> Output:
        ids, targets = _one_document_a_row(batch)
        inner = vars(self)["inner"]
        inner.training = self.training
        with self.precision():
            logits = inner(input_ids=ids, use_cache=False).logits
        logits = logits.flatten(0, 1).to(at_least_fp32(logits.dtype))
        whole = _WholeLogits(logits, targets.flatten())
        return self.conclude(batch, whole, Output((), None, None, {}))

    def generate(
        self, prompts: list[list[int]], most: int, choose: Callable[[Tensor], Any]
    ) -> None:
        inner = vars(self)["inner"]
        inner.training = False
        with self.precision():
            generate_with(inner, prompts, most, choose, self._device)

    def precision(self) -> AbstractContextManager[Any]:
        return Transformers.in_precision(self.compute_dtype, self._device)


def _one_document_a_row(batch: Batch) -> tuple[Tensor, Tensor]:
    """Unpack, with padding on the right: the one form that every causal model reads correctly."""
    document = batch.places.document
    length = document.shape[1]
    starts = np.flatnonzero(document == batch.places.index)
    owners = (document + np.arange(len(document))[:, None] * length)[document != PADDING]
    lengths = np.bincount(owners)[starts] if len(starts) else np.zeros(1, dtype=int)
    steps = np.arange(max(1, lengths.max()))
    real = steps < lengths[:, None]
    index = np.where(real, (starts[:, None] if len(starts) else 0) + steps, 0)
    where, padding = (to_device(torch.tensor(x), batch["targets"].device) for x in (index, ~real))
    targets = batch["targets"].take(where).masked_fill(padding, NO_TARGET)
    return batch["input_ids"].take(where), targets
