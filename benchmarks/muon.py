"""Muon: its update's time on one rank and on two, and its steps to AdamW's validation loss.

python benchmarks/muon.py [update] [learning]
"""

import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import repeat
from multiprocessing import get_context
from pathlib import Path
from statistics import median

import torch
from workloads import WORKLOADS

from lightron_core import Config, load_config, train
from lightron_core.testing import World, make_trainer, run_ranks

STEPS = 300
RATES = {"adamw": (1e-3, 2e-3, 4e-3), "muon": (2e-3, 4e-3, 8e-3)}


def update_seconds(world: World, config: Config) -> float:
    trainer = make_trainer(world, config)
    seconds = []
    for _ in range(4):
        for entry in trainer.ctx.ledger.trained():
            entry.tensor.grad = torch.randn_like(entry.tensor)
        world.gather(None)
        start = time.perf_counter()
        trainer.optimizer.apply(learning_rate=1e-3, clip_factor=1)
        seconds.append(time.perf_counter() - start)
    return median(seconds[1:])


def time_updates(folder: Path) -> None:
    for plugins in ("fsdp2", "ddp"):
        config = WORKLOADS["S"].config(folder, plugins).changed(optimizer="muon")
        turns = [[max(run_ranks(update_seconds, n, config)) for n in (1, 2)] for _ in range(5)]
        ratios = sorted(two / one for one, two in turns)
        print(
            f"S, [{plugins}]: on two ranks the update takes",
            *(f"{r:.2f}" for r in ratios),
            "of its time on one",
        )


def validation_curve(folder: Path, optimizer: str, rate: float) -> dict[int, float]:
    """The demo on one rank, at a constant rate, so that any step can be compared."""
    config = load_config(Path(__file__).parents[1] / "configs/demo.yaml").changed(
        output_dir=folder / f"{optimizer}-{rate}",
        plugins=[],
        optimizer=optimizer,
        training={"total_steps": STEPS, "learning_rate": rate, "lr_schedule": "constant"},
        eval={"holdout": 0.005, "interval": 20},
        checkpoint={"enabled": False},
        logging={"sample": None},
    )
    return {
        line["step"]: line["eval_loss"] for line in train(config).metrics if "eval_loss" in line
    }


def race_to_a_loss(folder: Path) -> None:
    runs = [(optimizer, rate) for optimizer, rates in RATES.items() for rate in rates]
    with ProcessPoolExecutor(2, get_context("spawn")) as pool:
        curves = list(pool.map(validation_curve, repeat(folder), *zip(*runs, strict=True)))
    goal = min(
        curve[STEPS] for (name, _), curve in zip(runs, curves, strict=True) if name == "adamw"
    )
    print(f"| optimizer | rate | validation loss after {STEPS} steps | steps to {goal:.3f} |")
    for (optimizer, rate), curve in zip(runs, curves, strict=True):
        reached = next((step for step, loss in curve.items() if loss <= goal), "-")
        print(f"| `{optimizer}` | {rate:g} | {curve[STEPS]:.3f} | {reached} |")


if __name__ == "__main__":
    os.environ["OMP_NUM_THREADS"] = "1"
    for name in sys.argv[1:] or ["update", "learning"]:
        with tempfile.TemporaryDirectory() as scratch:
            {"update": time_updates, "learning": race_to_a_loss}[name](Path(scratch))
