"""What `lightron plan` costs, and how one rank's set-up grows with the number of ranks."""

import os
import subprocess
import sys
import time
import tracemalloc
from pathlib import Path

from lightron_core.loading.configs import load_config
from lightron_core.loading.source import resolve_model
from lightron_core.run.preflight import dry_run

RECIPES = Path(__file__).parents[1] / "configs" / "cluster"


def timed(*arguments: str) -> None:
    start = time.perf_counter()
    command = [Path(sys.executable).with_name("lightron"), "plan", *arguments]
    process = subprocess.Popen(command, cwd=RECIPES, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    cost = f"{time.perf_counter() - start:.0f} s, {usage.ru_maxrss / 1024:.0f} MiB"
    print(f"plan {' '.join(arguments)}: {'failed' if status else cost}", flush=True)


if __name__ == "__main__":
    timed("llama-70b.yaml", "--ranks", "1024")
    timed("llama-8b.yaml", "--ranks", "64", "--search")
    config = load_config(RECIPES / "llama-70b.yaml")
    source = resolve_model(config.model)
    dry_run(config, source, 256)  # so that imports do not count
    for ranks in (64, 1024, 16384):
        config = config.changed(training={"global_batch_size": ranks})
        start = time.perf_counter()
        dry_run(config, source, ranks)
        seconds = time.perf_counter() - start
        tracemalloc.start()
        dry_run(config, source, ranks)
        print(
            f"set-up of one rank in {ranks}: {seconds:.2f} s, "
            f"{tracemalloc.get_traced_memory()[1] / 2**20:.1f} MiB"
        )
        tracemalloc.stop()
