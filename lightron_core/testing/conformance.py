"""Puts a plugin, family, objective or optimizer through all that the law promises of it."""

import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from lightron_core.commands import Verdict, export, verify
from lightron_core.config import Config
from lightron_core.config.options import PluginChoice
from lightron_core.engine.stack import PLUGINS, Stack, changes_model, instantiate, working_order
from lightron_core.engine.trainer import declare_layout
from lightron_core.errors import LightronError
from lightron_core.loading.source import resolve_model
from lightron_core.run.jobs import run_training
from lightron_core.run.preflight import default_ranks, dry_run
from lightron_core.testing.parity import assert_equal_to_transformers
from lightron_core.testing.tiny import tiny_config


def assert_equal_to_one_process(config: Config, ranks: int | None = None, **how: Any) -> Verdict:
    verdict = verify(config, ranks, **how)
    if not verdict.equal:
        raise AssertionError(str(verdict))
    return verdict


def in_working_order(choices: Sequence[Any]) -> list[Any]:
    plugins = [
        instantiate(n, PluginChoice.model_validate(choice)) for n, choice in enumerate(choices)
    ]
    return [choices[plugins.index(plugin)] for plugin in working_order(plugins)]


def _bundled() -> Iterator[Any]:
    for name, plugin in PLUGINS.bundled().items():
        sized = {"size": 2} if "size" in plugin.options_model.model_fields else {}
        if not plugin.inexact and plugin.test_options is not None:
            yield {name: sized | dict(plugin.test_options)}


def _runnable(folder: Path, choices: list[Any], **changes: Any) -> Config:
    """The stack as it is or, if it needs ranks that split rows, with the first that has them."""
    mesh_errors, model_errors = [], []
    for extra in ([], *([choice] for choice in _bundled())):
        try:
            config = tiny_config(folder, in_working_order([*choices, *extra]), **changes)
            ranks = default_ranks(config)
            declare_layout(Stack(config.plugins)).fit(ranks, config.mesh_order)
        except LightronError as error:
            mesh_errors.append(error)
            continue
        try:
            ctx = dry_run(config, resolve_model(config.model), ranks).ctx
        except LightronError as error:
            model_errors.append(error)
            continue
        if not extra or ctx.mesh.splitting("rows"):
            return config
    # If more ranks gave it a mesh, their lack is not why it was refused.
    raise (model_errors or mesh_errors)[0]


def check_plugin(choice: Any, companions: Sequence[Any] | None = None) -> list[str]:
    """Verify an item of `plugins` alone and with each companion, resume it elsewhere, export it.

    The companions are by default all exact bundled plugins. Returns why any of them were refused.
    """
    return _check([choice], companions)


def check_family(model_type: str, companions: Sequence[Any] | None = None) -> list[str]:
    """As `check_plugin`, for an installed family. Its export must also agree with transformers."""
    with tempfile.TemporaryDirectory() as scratch:
        assert_equal_to_transformers(tiny_config(Path(scratch), [], model_type))
    return _check([], companions, family=model_type)


def check_objective(choice: Any, companions: Sequence[Any] | None = None) -> list[str]:
    """As `check_plugin`, for a config's `objective`."""
    return _check([], companions, objective=choice)


def check_optimizer(choice: Any, companions: Sequence[Any] | None = None) -> list[str]:
    """As `check_plugin`, for a config's `optimizer`."""
    return _check([], companions, optimizer=choice)


def _check(choices: list[Any], companions: Sequence[Any] | None, **changes: Any) -> list[str]:
    refused, stacks = [], []
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        alone = _runnable(folder, choices, **changes)
        for companion in _bundled() if companions is None else companions:
            try:
                stacks.append(_runnable(folder, [*choices, companion], **changes))
            except LightronError as error:
                refused.append(str(error))
        if choices or not stacks:  # without plugins, `alone` is the one process itself
            assert_equal_to_one_process(alone)
        for config in stacks:
            assert_equal_to_one_process(config)
        _check_resume(alone if choices else max([alone, *stacks], key=default_ranks), folder)
    return refused


def _check_resume(config: Config, folder: Path) -> None:
    stack = Stack(config.plugins)
    single = config.changed(plugins=stack.choices(changes_model))

    def weights_after(name: str, legs: list[Config]) -> dict[str, torch.Tensor]:
        for number, leg in enumerate(legs, 1):
            steps = {"total_steps": 3 * number // len(legs)}
            run_training(leg.changed(output_dir=folder / name, training=steps))
        trusted = [choice.name for choice in config.plugins]
        export(folder / name, folder / f"{name}-export", "float64", trust=trusted)
        return load_file(folder / f"{name}-export" / "model.safetensors")

    moved = weights_after("moved", [config, single, config])
    # An inexact plugin cannot equal one process, but a resume must not change what it does.
    unbroken = weights_after("unbroken", [config if stack.inexact else single])
    resumed = weights_after("resumed", [config] * 3) if stack.inexact else moved
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=1e-10)
