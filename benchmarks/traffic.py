"""Operators launched and bytes moved for a token of the 1B llama in bf16, beside transformers'.

It needs no GPU: tensors have no values, and take the operators that they would on one. Nothing is
compiled, so Inductor's kernels count in their plain form. An operator moves its inputs and its
results; a view moves nothing. Matmuls and attention's own kernels are counted apart.
"""

import tempfile
from collections import Counter
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from workloads import WORKLOADS, Workload

from lightron_core.loading.source import resolve_model
from lightron_core.run.assembly import assemble
from lightron_core.run.preflight import pretend_rank

WORK = WORKLOADS["1B"]
DEVICE = torch.device("meta")
_MATMULS = ("mm", "addmm", "bmm", "attention")
_FREE = ("empty", "_unsafe_view", "detach", "_assert")
_ONLY_WRITE = ("zero", "fill", "copy_", "full", "ones")
_PICK = ("embedding", "gather", "index_select", "nll_loss_forward")  # read as much as they write
_PLACE = ("scatter_", "index_add_")  # touch as much of their first argument as of their last


def _bytes(tensors) -> int:
    """A broadcast dimension is read once."""
    tensors = [x for x in tree_leaves(tensors) if isinstance(x, torch.Tensor)]
    return sum(min(x.nbytes, x.untyped_storage().nbytes()) for x in tensors)


class Counted(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.launches = 0
        self.moved = Counter()

    def __torch_dispatch__(self, operator, types, arguments=(), named=None):
        result = operator(*arguments, **(named or {}))
        name = operator.overloadpacket.__name__
        if operator.is_view or any(word in name for word in _FREE):
            return result
        self.launches += 1
        if name in _PICK:
            self.moved[name] += 2 * _bytes(result)
        elif name in _PLACE:
            self.moved[name] += 3 * _bytes(arguments[-1])
        else:
            read = arguments[1:] if any(word in name for word in _ONLY_WRITE) else arguments
            self.moved[name] += _bytes(read) + _bytes(result)
        return result

    def outside_matmuls(self) -> Counter:
        return Counter(
            {
                k: v
                for k, v in self.moved.items()
                if not k.rstrip("_").endswith(_MATMULS) and "attention" not in k
            }
        )


class Autocast(TorchFunctionMode):
    """What autocast and SDPA do on a GPU: matmuls in bf16, and the flash kernel."""

    def __torch_function__(self, function, types, arguments=(), named=None):
        if function is F.linear:
            return function(*(x.bfloat16() for x in arguments if x is not None))
        if function is F.scaled_dot_product_attention:
            flash = torch.ops.aten._scaled_dot_product_flash_attention
            return flash(*(x.bfloat16() for x in arguments), 0.0, True)[0]
        return function(*arguments, **(named or {}))


class FusedNorm(torch.autograd.Function):
    """`F.rms_norm` is one kernel each way on CUDA, and many on other devices."""

    @staticmethod
    def forward(ctx, x, shape, weight, eps):
        ctx.save_for_backward(x, weight)
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient * x, None, torch.zeros_like(weight), None


def ours(folder: Path, work: Workload, plugins: str) -> Counted:
    config = work.config(folder, plugins)
    ids = np.zeros(WORK.length, dtype=np.int64)
    row = {"input_ids": ids, "targets": ids, "positions": np.arange(WORK.length)}
    with pretend_rank(0, 1), patch.object(F, "rms_norm", FusedNorm.apply):
        trainer = assemble(config, resolve_model(config.model), DEVICE).trainer
        trainer.allocate()
        rows = [[row] * len(part) for part in trainer.deal(range(WORK.rows))]
        step = trainer.start_step(1, rows, training=True)
        with Counted() as counted:
            trainer.compute(step)
    return counted


def theirs() -> Counted:
    with DEVICE:
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(**WORK.model)
        )
    ids = torch.zeros(WORK.micro_batch, WORK.length, dtype=torch.long, device=DEVICE)
    no_mask = patch(f"{type(model).__module__}.create_causal_mask", lambda **_: None)
    with (
        no_mask,
        patch("transformers.integrations.sdpa_attention.use_gqa_in_sdpa", lambda *_: True),
        Counted() as counted,
    ):
        for _ in range(WORK.rows // WORK.micro_batch):
            with Autocast():
                loss = model(ids, labels=ids, use_cache=False).loss
            loss.backward()
    return counted


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        found = {
            "transformers": theirs(),
            "Lightron": ours(Path(scratch), WORK, ""),
            "Lightron, `lora`": ours(Path(scratch), WORKLOADS["1B-lora"], "lora"),
        }
    tokens = WORK.rows * WORK.length
    most = found["transformers"].outside_matmuls().total()
    print("| trainer | operators a step | MB a token outside matmuls | ratio | the most |")
    for name, counted in found.items():
        moved = counted.outside_matmuls()
        largest = ", ".join(f"{op} {size / moved.total():.0%}" for op, size in moved.most_common(4))
        figures = f"{counted.launches:,} | {moved.total() / tokens / 1e6:.1f}"
        print(f"| {name} | {figures} | {moved.total() / most:.2f}x | {largest} |")
