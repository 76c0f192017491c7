"""How far the `fp8` plugin moves the demo's loss curve: python benchmarks/fp8_loss.py"""

import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np

from lightron_core import load_config, train

WINDOW = 50


def curve(plugins: list[str]) -> np.ndarray:
    """The mean loss of each window of steps."""
    with tempfile.TemporaryDirectory() as folder:
        config = load_config(Path(__file__).parents[1] / "configs/demo.yaml").changed(
            output_dir=folder,
            plugins=plugins,
            checkpoint={"enabled": False},
            logging={"sample": None},
        )
        losses = [line["loss"] for line in train(config).metrics if "loss" in line]
    return np.reshape(losses, (-1, WINDOW)).mean(1)


if __name__ == "__main__":
    os.environ["OMP_NUM_THREADS"] = "1"
    with ProcessPoolExecutor(2, get_context("spawn")) as pool:
        plain, rounded = pool.map(curve, [[], ["fp8"]])
    print("| steps | fp32 | fp8 | difference |")
    for number, (exact, ours) in enumerate(zip(plain, rounded, strict=True), 1):
        print(f"| to {number * WINDOW} | {exact:.4f} | {ours:.4f} | {ours / exact - 1:+.2%} |")
