"""Any other causal language model, trained through transformers' own module."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from lightron_core.batches import NO_TARGET, PADDING, Batch, to_device
from lightron_core.engine.protocols import Chunk
from lightron_core.errors import LightronError, first_line
from lightron_core.model.base import Model, Output
from lightron_core.model.precision import at_least_fp32
from lightron_core.model.prediction import FrozenLogits, Vocabulary
from lightron_core.parameters import Declaration, Init, set_declaration

aten = torch.ops.aten


class _InitRecorder(TorchDispatchMode):
    """Notes how transformers would have filled each meta tensor, so that any box can be made."""

    def __init__(self) -> None:
        super().__init__()
        self.inits: dict[torch.UntypedStorage, Init | None] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        target = args[0] if args else None
        if isinstance(target, Tensor) and target.is_meta and op._schema.is_mutable:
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


def position_limit(config: Any) -> int | None:
    """How many positions a model has, if it learns them rather than rotates."""
    text = config.get_text_config()
    rotates = getattr(text, "rope_parameters", None)
    return None if rotates else getattr(text, "max_position_embeddings", None)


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

    def cross_entropy(self, slope: float | None) -> Tensor:
        return F.cross_entropy(self.logits, self.targets, reduction="sum")

    def normalisers_and_targets(self) -> Tensor:
        logits = self._scored()
        targets = self.targets[self.targets != NO_TARGET]
        return torch.cat([logits.logsumexp(1, keepdim=True), logits.gather(1, targets[:, None])], 1)

    def map(self, function: Callable[..., Tensor], others: tuple[FrozenLogits, ...]) -> Tensor:
        pieces = (other.piece(slice(None)) for other in others)
        return function(Vocabulary(), self._scored(), *pieces).flatten()

    def frozen(self) -> FrozenLogits:
        raise LightronError("objective: its second model must be of one of Lightron's families.")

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
        self._device_type = device.type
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
                shape = tuple(parameter.shape)
                init = recorder.inits.get(parameter.untyped_storage())
                dims = tuple("vocab" if module in ends and not n else "" for n in range(len(shape)))
                set_declaration(module, name, Declaration(shape, dims, init))
            for name, buffer in module.named_buffers(recurse=False):
                if name not in module._non_persistent_buffers_set:
                    shape = tuple(buffer.shape)
                    uniform = buffer.numel() and bool((buffer == buffer.flatten()[0]).all())
                    init = Init(float(buffer.flatten()[0])) if uniform else None
                    set_declaration(module, name, Declaration(shape, ("",) * len(shape), init))
        trained = {p for part in _language_parts(inner) for p in part.parameters()}
        for parameter in set(inner.parameters()) - trained:  # or weight decay would shrink it
            parameter.requires_grad_(False)
        # Sharing the children, rather than being their grandparent, keeps transformers' names.
        self._modules = inner._modules
        self._parameters, self._buffers = inner._parameters, inner._buffers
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
        return self._conclude(batch, whole, Output((), None, None, {}))

    def precision(self) -> AbstractContextManager[Any]:
        if self.compute_dtype == torch.bfloat16:
            return torch.autocast(self._device_type, torch.bfloat16)
        return StayInFp64() if self.compute_dtype == torch.float64 else nullcontext()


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
