"""Where a step goes: python benchmarks/profile_step.py WORK [STACK] [--trace FILE]

It profiles one rank's third step, and prints the operators that take longest.
"""

import argparse
import tempfile
from pathlib import Path

import torch
from workloads import workload

from lightron_core import Config, Engine
from lightron_core.run.world import World
from lightron_core.testing import run_ranks


def profile(world: World, config: Config, trace: str | None) -> str:
    with Engine(config, world) as engine:
        engine.train_step()
        engine.train_step()
        with torch.profiler.profile() as profiler:
            engine.train_step()
    if trace and world.rank == 0:
        profiler.export_chrome_trace(trace)
    where = "device" if config.training.device == "cuda" else "cpu"
    return profiler.key_averages().table(f"self_{where}_time_total", 30, max_name_column_width=60)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", help="a name in workloads.py")
    parser.add_argument("stack", nargs="?", default="", help="as in YAML, without brackets")
    parser.add_argument("--trace", help="also write a trace for Perfetto to this file")
    arguments = parser.parse_args()
    work = workload(arguments.work)
    with tempfile.TemporaryDirectory() as folder:
        config = work.config(Path(folder), arguments.stack)
        print(run_ranks(profile, work.ranks, config, arguments.trace)[0])


if __name__ == "__main__":
    main()
