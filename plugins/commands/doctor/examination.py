"""Versions, devices, the kernels that pass, and each axis's bandwidth."""

import platform
from collections import Counter
from importlib.metadata import version

import torch

from lightron_core import Config, __version__, parse_config
from lightron_core.api import counted, size_in_words
from lightron_core.api.parallel import Group
from lightron_core.api.tools import World, assemble, choose_kernels, resolve_model, with_precision
from lightron_plugins.commands.link_timing import MESSAGE_BYTES, best_seconds


def stand_in_config() -> Config:
    """For a look at the machine alone: a mixture, which needs most kinds of kernel."""
    return parse_config({"model": {"config": {"model_type": "mixtral", "num_hidden_layers": 1}}})


def examine(world: World, config: Config) -> int:
    """On each rank. It takes no memory for the model. Returns 1 if a kernel has failed."""
    device = world.connect(config.training.device)
    config = with_precision(world, config, device, {})
    with world.watchdog.long_task():
        trainer = assemble(config, resolve_model(config.model), device, world.store).trainer
        ctx = trainer.ctx
        choices, failures = choose_kernels(trainer, config.kernels)
    kernels = [f"{name}: {choice.name}" for name, choice in choices.items()]
    devices, kernels_of, failures_of = zip(
        *world.gather((_describe(device), kernels, failures)), strict=True
    )
    rows = [("versions", _versions(device))]
    rows += [("device", f"{counted(n, 'rank')} on {name}") for name, n in Counter(devices).items()]
    rows.append(("precision", config.training.precision))
    used = dict.fromkeys(line for lines in kernels_of for line in lines)
    rows += [("kernel", line) for line in used or ["the plain ones"]]
    ctx.mesh.frozen = False
    spans = {name: (axis,) for name, axis in ctx.mesh.axes.items()} | ctx.mesh.folded
    for name, axes in spans.items():
        if (group := ctx.mesh.group(*axes)).size > 1:
            slowest = min(world.gather(_bytes_per_second(group, device)))
            rows.append(
                ("axis", f"{name} {group.size}: {slowest / 1e9:.3g} GB/s a rank, in an all-reduce")
            )
    console = world.console
    console.facts(rows)
    for failure in dict.fromkeys(line for lines in failures_of for line in lines):
        console.warn(failure)
    return int(any(failures_of))


def _versions(device: torch.device) -> str:
    found = [
        f"lightron {__version__}",
        f"Python {platform.python_version()}",
        f"torch {torch.__version__}",
    ]
    if device.type == "cuda":
        nccl = ".".join(map(str, torch.cuda.nccl.version()))
        found += [
            f"CUDA {torch.version.cuda}",
            f"cuDNN {torch.backends.cudnn.version()}",
            f"NCCL {nccl}",
        ]
    return ", ".join([*found, f"transformers {version('transformers')}"])


def _describe(device: torch.device) -> str:
    if device.type != "cuda":
        return f"{platform.machine()} CPU, with {counted(torch.get_num_threads(), 'thread')} each"
    card = torch.cuda.get_device_properties(device)
    return f"{card.name}, {size_in_words(card.total_memory)}"


def _bytes_per_second(group: Group, device: torch.device) -> float:
    """What a rank sends in the best of a few sums, as `plan`'s machines give it."""
    values = torch.zeros(MESSAGE_BYTES[device.type] // 4, device=device)
    seconds = best_seconds(lambda: group.all_reduce(values, "activation").wait(), values)
    return 2 * values.nbytes * (group.size - 1) / group.size / seconds
