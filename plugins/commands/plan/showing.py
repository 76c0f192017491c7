"""Shows what `lightron plan` has found."""

import json
from typing import Any

import yaml

from lightron_core import Config
from lightron_core.api import Console, counted, fact_in_words, size_in_words
from lightron_plugins.commands.plan.machines import Machine
from lightron_plugins.commands.plan.planner import RESERVE, make_plan
from lightron_plugins.commands.plan.search import search


def show_plan(config: Config, ranks: int, machine: Machine, as_json: bool) -> None:
    plan = make_plan(config, ranks, machine)
    if as_json:
        print(json.dumps(plan, indent=2))
    else:
        _print_plan(plan, machine)


def show_search(config: Config, ranks: int, machine: Machine, as_json: bool) -> None:
    found = search(config, ranks, machine)
    if as_json:
        print(json.dumps(found, indent=2))
        return
    if not found["stacks"]:
        size = size_in_words(machine.memory)
        print(f"No stack was found that fits {size} on {counted(ranks, 'rank')}.")
        if not (found := found.get("with_changes", {})):
            print("Try more ranks, or a shorter training.seq_length.")
            return
        print(f"It fits with {' and '.join(found['added'])}, at the price of another result.\n")
    Console().table(
        f"The fastest of {found['considered']:,} stacks, by estimate",
        ["seconds", "memory", "micro-batch", "stack"],
        [
            [
                f"{stack['estimated_step_seconds']:.3g}",
                size_in_words(stack["estimated_memory"]),
                str(stack["micro_batch_size"]),
                ", ".join(map(_in_short, stack["plugins"])) or "one process",
            ]
            for stack in found["stacks"]
        ],
    )
    best = found["stacks"][0]
    print("\nThe first, rehearsed:")
    _print_plan(found["plan"], machine)
    snippet = {
        "plugins": best["plugins"],
        "training": {"micro_batch_size": best["micro_batch_size"]},
    }
    print(f"\n{yaml.safe_dump(snippet, sort_keys=False)}", end="")


def _in_short(choice: Any) -> str:
    if isinstance(choice, str):
        return choice
    [(name, options)] = choice.items()
    return f"{name} {options.get('size', '')}".strip()


def _print_plan(plan: dict[str, Any], machine: Machine) -> None:
    console = Console()
    stages = plan["stages"]
    axes = [
        f"{axis['axis']} {axis['size']}: "
        + ("crosses machines" if axis["crosses_machines"] else "within a machine")
        + "".join(f", folded into {host}" for host in axis["folded_into"])
        for axis in plan["mesh"]
    ]
    console.facts(
        [
            ("model", f"{plan['parameters']:,} parameters"),
            ("ranks", f"{plan['ranks']}, {machine.devices} a machine"),
            ("device", f"{machine.tflops:g} TFLOP/s, {size_in_words(machine.memory)} (--machine)"),
            *(("mesh", axis) for axis in axes),
            ("step", f"{counted(plan['micro_batches'], 'micro-batch')} a rank"),
            ("rows", f"{plan['seq_length']:,} tokens"),
            *(("", f"{name}: {fact_in_words(value)}") for name, value in plan["facts"].items()),
        ]
    )
    for title, key in (
        ("Memory of a rank", "memory"),
        ("Sent by a rank in a step", "bytes_by_axis"),
    ):
        columns = list(dict.fromkeys(name for stage in stages for name in stage[key]))
        sizes = [[size_in_words(stage[key].get(name, 0)) for name in columns] for stage in stages]
        if columns:
            Console().table(
                title, ["stage", *columns], [[str(n), *row] for n, row in enumerate(sizes)]
            )
    if (sampling := plan.get("sampling")) and sampling["states"]:
        console.say(
            f"\nWhile it samples {sampling['answers']:,} answers, a rank's states take up to "
            f"{size_in_words(sampling['states'])}, {size_in_words(sampling['state_of_one'])} an "
            "answer. With less memory free, answers wait their turn."
        )
    verdict = ("Fits", "green") if plan["fits"] else ("Does NOT fit", "red")
    console.say(
        "\n",
        verdict,
        f" {size_in_words(plan['device_memory'])}, of which {RESERVE:.0%} is kept in reserve: "
        f"the peak is {size_in_words(plan['peak_memory'])}.",
    )
    speed = plan["estimated_tokens_per_second"]
    run = plan["estimated_run_seconds"]
    rows = [
        ("step", f"{plan['estimated_step_seconds']:.3g} s, bound by {plan['bound_by']}"),
        ("speed", f"{speed:,.0f} tokens/s, {speed / plan['ranks']:,.0f} a rank"),
        ("MFU", f"{plan['estimated_mfu']:.0%}"),
    ]
    if run:
        rows.append(
            ("run", f"{run / 86400:,.1f} days" if run > 2 * 86400 else f"{run / 3600:.2g} hours")
        )
    console.say(("\nEstimates, not measurements", "bold"))
    console.facts(rows)
    for warning in plan["warnings"]:
        console.warn(warning)
