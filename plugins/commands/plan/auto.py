"""`plugins: auto`: the stack that `plan --search` finds best for the devices that are there.

The config that it chooses lists that stack, and then `auto` with the hardware that it was chosen
for. Checkpoints store that config. So a resume keeps the stack until the hardware differs.
"""

import math
from collections.abc import Mapping
from typing import Any

import yaml
from pydantic import PositiveFloat, PositiveInt

from lightron_core import Config
from lightron_core.api import LightronError, Options, counted, size_in_words
from lightron_core.api.family import Decoder
from lightron_core.api.parallel import Context, Layout, Plugin, hookimpl
from lightron_core.api.tools import (
    PRECISIONS,
    PluginChoice,
    World,
    dry_run,
    resolve_run_model,
    run_ranks,
    with_precision,
)
from lightron_plugins.commands.plan.machines import Machine
from lightron_plugins.commands.plan.measuring import device_name, measure_machine
from lightron_plugins.commands.plan.planner import make_plan
from lightron_plugins.commands.plan.search import AUTO, SEARCHED, around_the_searched, search

_NOISE = 4  # links whose measured rates are within this factor are taken to be the same
_MOST_ROWS = 8


class Hardware(Options):
    ranks: PositiveInt
    device: str
    machine: Machine

    def is_like(self, other: "Hardware") -> bool:
        def identity(each: Hardware) -> tuple[object, ...]:
            return each.ranks, each.device, each.machine.devices, each.machine.memory_gib

        ours, theirs = self.machine, other.machine
        ratios = (ours.bytes_per_second(c) / theirs.bytes_per_second(c) for c in (False, True))
        has_same_links = self.ranks == 1 or all(1 / _NOISE < each < _NOISE for each in ratios)
        return identity(self) == identity(other) and has_same_links


class AutoOptions(Options):
    memory_gib: PositiveFloat | None = None
    """Plan for this much of each device's memory. By default all of it."""
    chosen_for: Hardware | None = None
    """A run fills this in: the hardware for which the other plugins were chosen."""


class Auto(Plugin):
    """Choose the parallelisms, recomputation and micro-batch size for the devices that are there.

    A `training.micro_batch_size` in the config is the most that it will take.
    """

    options_model = AutoOptions
    options: AutoOptions
    handles_shared_prompts = True
    test_options = None  # it stands for the others

    @hookimpl
    def build_mesh(self, layout: Layout) -> None:
        if not self.options.chosen_for:  # for checks before any rank has started
            layout.add_axis(self, "rows", None)

    @classmethod
    def memory_advice(cls, ctx: Context) -> tuple[int, str] | None:
        is_listed = any(isinstance(each, cls) for each in ctx.stack.plugins)
        return (0, f"Give {AUTO} a `memory_gib` below the device's") if is_listed else None

    def _check(self, config: Config) -> None:
        listed = [each.name for each in config.plugins if each.name in SEARCHED]
        if listed and not self.options.chosen_for:
            raise self.error(f"it chooses whether to have {listed[0]}. List only one of the two.")
        if config.mesh_order:
            raise self.error("it orders the mesh too. Leave out mesh_order.")

    def choose_config(self, config: Config, world: World, earlier: Mapping[str, Any]) -> Config:
        self._check(config)
        device = world.connect(config.training.device)
        precision = with_precision(world, config, device, {}).training.precision
        machine = measure_machine(world, device, PRECISIONS[precision])
        memory = min(machine.memory_gib, self.options.memory_gib or math.inf)
        machine = machine.model_copy(update={"memory_gib": memory})
        name = world.gather(device_name(device))[0]
        hardware = Hardware(ranks=world.size, device=name, machine=machine)
        is_limited = "micro_batch_size" in config.training.model_fields_set
        most = config.training.micro_batch_size if is_limited else _MOST_ROWS

        for before in (earlier, config.model_dump(mode="json")):
            was = _hardware_of(before)
            if (
                was
                and was.is_like(hardware)
                and _longest_row(before) == _longest_row(config.model_dump())
            ):
                stack = [each for each in before["plugins"] if _name(each) in SEARCHED]
                size = min(before["training"]["micro_batch_size"], most)
                return self._announced(config, stack, size, was, world, "keeps its choice")

        world.console.status("Choosing a stack...")
        found = None
        if world.rank == 0:
            problem = config.changed(training={"precision": precision, "device": device.type})
            with world.watchdog.long_task():  # its rehearsals need a process without a group
                [found] = run_ranks(_best_stack, 1, problem, hardware, most)
        verb = "chooses again" if _hardware_of(earlier) else "chooses"
        stack, size = world.gather(found)[0]
        return self._announced(config, stack, size, hardware, world, verb)

    def _announced(
        self,
        config: Config,
        stack: list[Any],
        size: int,
        hardware: Hardware,
        world: World,
        verb: str,
    ) -> Config:
        before, after = around_the_searched(config)
        plugins = [*before, *stack, *after]
        machine = hardware.machine
        world.console.say(
            f"{self.name} {verb} for {counted(hardware.ranks, 'rank')} on {hardware.device}, with "
            f"{size_in_words(machine.memory)} each and links of {machine.inner_gb_per_s:g} GB/s"
            + (f" and {machine.outer_gb_per_s:g} GB/s" if hardware.ranks > machine.devices else "")
            + ":"
        )
        snippet = {"plugins": plugins, "training": {"micro_batch_size": size}}
        world.console.say(yaml.safe_dump(snippet, sort_keys=False, default_flow_style=None))
        own = self.options.model_copy(update={"chosen_for": hardware}).model_dump(exclude_none=True)
        phases = [phase.model_dump() for phase in config.phases]
        for each in (phase["training"] for phase in phases):
            each["micro_batch_size"] = each["micro_batch_size"] and min(
                each["micro_batch_size"], size
            )
        sizes = {"micro_batch_size": size}
        return config.changed(plugins=[*plugins, {self.name: own}], training=sizes, phases=phases)


def _name(choice: Any) -> str:
    return PluginChoice.model_validate(choice).name


def _hardware_of(config: Mapping[str, Any]) -> Hardware | None:
    choices = map(PluginChoice.model_validate, config.get("plugins", ()))
    found = next((each.options.get("chosen_for") for each in choices if each.name == AUTO), None)
    return Hardware.model_validate(found) if found else None


def _longest_row(config: Mapping[str, Any]) -> int:
    return max(each["training"]["seq_length"] or 0 for each in (config, *config["phases"]))


def is_undecided(config: Config) -> bool:
    return any(each.name == AUTO and not each.options.get("chosen_for") for each in config.plugins)


def _best_stack(_: World, config: Config, hardware: Hardware, most: int) -> tuple[list[Any], int]:
    """The searched plugins, and the micro-batch size."""
    ranks, machine = hardware.ranks, hardware.machine
    before, after = around_the_searched(config)
    built = dry_run(config.changed(plugins=before), resolve_run_model(config), 1)
    sharded = ["recompute", "fsdp2"] if ranks > 1 else ["recompute"]
    if not isinstance(built.model, Decoder):  # which the search does not know
        state = sum(entry.box.numel * (18 if entry.trainable else 4) for entry in built.ctx.ledger)
        copied = ["ddp"] if ranks > 1 else []
        return copied if state < machine.memory / 2 else sharded, most
    phases = [each.model_dump(exclude={"training": {"micro_batch_size"}}) for each in config.phases]
    found = search(config := config.changed(phases=phases), ranks, machine, most)
    if found["stacks"]:
        best = found["stacks"][0]
        stack = [each for each in best["plugins"] if _name(each) in SEARCHED]
        return stack, best["micro_batch_size"]
    # The search leaves no rank without rows, and rehearses only a few stacks.
    leanest = config.changed(plugins=[*before, *sharded, *after], training={"micro_batch_size": 1})
    if make_plan(leanest, ranks, machine)["fits"]:
        return sharded, 1
    added = found.get("with_changes", {}).get("added")
    advice = f"One would with {' and '.join(added)}" if added else "Try more ranks, or shorter rows"
    raise LightronError(
        f"plugins: {AUTO} finds no stack that fits {size_in_words(machine.memory)} on "
        f"{counted(ranks, 'rank')}. {advice}."
    )
