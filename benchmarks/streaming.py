"""The wait for a stream's first step, and its memory: python benchmarks/streaming.py [MB ...]"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from corpus import write_text

from lightron_core.api.tools import read_metrics

FILE_MB, STEPS = 100, 60
CONFIG = {
    "model": {
        "tokenizer": "HuggingFaceTB/SmolLM2-135M",
        "config": {
            "model_type": "llama",
            **{"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1},
            **{"num_attention_heads": 1, "num_key_value_heads": 1},
        },
    },
    "training": {"seq_length": 64, "global_batch_size": 16, "total_steps": STEPS},
    "checkpoint": {"enabled": False},
}


def measure(folder: Path, megabytes: int) -> str:
    """From the command's start, on one rank, which therefore reads all lanes."""
    data = folder / "data"
    data.mkdir()
    first = data / "0.jsonl"
    write_text(first, FILE_MB)
    for number in range(1, megabytes // FILE_MB):
        shutil.copyfile(first, data / f"{number}.jsonl")
    dataset = {"name": str(data), "streaming": True}
    path = folder / "config.json"
    path.write_text(json.dumps(CONFIG | {"dataset": dataset, "output_dir": str(folder / "run")}))
    start = time.perf_counter()
    cache = {"LIGHTRON_CACHE": str(folder / "cache")}
    command = [sys.executable, "-m", "lightron_core", "--config", path]
    with subprocess.Popen(command, env=os.environ | cache, stdout=subprocess.DEVNULL) as run:
        while not read_metrics(folder / "run") and run.poll() is None:
            time.sleep(0.05)
        waited = time.perf_counter() - start
    peak = read_metrics(folder / "run")[-1]["peak_memory"] / 2**20
    cached = sum(file.stat().st_size for file in (folder / "cache").rglob("*"))
    return f"first step after {waited:.1f} s; peak {peak:.0f} MiB; {cached} bytes cached"


if __name__ == "__main__":
    for size in map(int, sys.argv[1:] or [200, 2000]):
        with tempfile.TemporaryDirectory() as scratch:
            print(f"{size} MB: {measure(Path(scratch), size)}", flush=True)
