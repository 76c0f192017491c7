"""How far the `fp8` plugin moves the demo's loss curve: python benchmarks/fp8_loss.py

At a high learning rate, training amplifies any rounding. The control shows by how much: it is the
fp32 run with another micro-batch size, which changes only the order of sums.
"""

import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np

from lightron_core import load_config, train

WINDOW = 50
RATES = (1e-3, 5e-3)  # the demo's own, and one that is too high for it
RUNS = {"fp8": (["fp8"], 8), "fp32": ([], 8), "control": ([], 16)}


def curve(rate: float, plugins: list[str], micro_batch_size: int) -> np.ndarray:
    """The mean loss of each window of steps."""
    with tempfile.TemporaryDirectory() as folder:
        config = load_config(Path(__file__).parents[1] / "configs/demo.yaml").changed(
            output_dir=folder,
            plugins=plugins,
            training={"learning_rate": rate, "micro_batch_size": micro_batch_size},
            checkpoint={"enabled": False},
            logging={"sample": None},
        )
        losses = [line["loss"] for line in train(config).metrics if "loss" in line]
    return np.reshape(losses, (-1, WINDOW)).mean(1)


def difference(losses: np.ndarray, exact: np.ndarray) -> str:
    relative = losses / exact - 1
    return f"{max(relative, key=abs):+.2%}, and {relative[-1]:+.2%} at the end"


if __name__ == "__main__":
    os.environ["OMP_NUM_THREADS"] = "1"
    with ProcessPoolExecutor(2, get_context("spawn")) as pool:
        jobs = {
            (name, rate): pool.submit(curve, rate, *run)
            for name, run in RUNS.items()
            for rate in RATES
        }
    print("| learning rate | fp32's last loss | the control's largest difference | fp8's |")
    for rate in RATES:
        rounded, exact, control = (jobs[name, rate].result() for name in RUNS)
        print(
            f"| {rate} | {exact[-1]:.3f} | {difference(control, exact)} | "
            f"{difference(rounded, exact)} |"
        )
