"""DPO against TRL's DPOTrainer, on SmolLM2-135M-Instruct: python benchmarks/preferences.py

Each runs in a process of its own, in fp32 and without recomputation, on the same pairs in order.
"""

import json
import resource
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAIRS, RATE = 8, 2e-6  # TRL's default batch


def pairs(count: int) -> list[dict[str, str]]:
    """Answers of uneven length, as in real preference data."""

    def counting(start: int, stop: int, stride: int) -> str:
        return " " + ", ".join(map(str, range(start, stop, stride))) + "."

    return [
        {
            "prompt": f"Count from {n} to {stop - 1}, and leave no number out:",
            "chosen": counting(n, stop, 1),
            "rejected": counting(n, stop, 2),
        }
        for n in range(count)
        for stop in [n + 8 + 7 * n % 24]
    ]


def lightron(folder: Path, steps: int) -> tuple[list[float], list[float]]:
    from lightron_core import Engine, parse_config

    data = folder / "pairs.jsonl"
    data.write_text("\n".join(map(json.dumps, pairs(PAIRS * steps))))
    training = {"seq_length": 256, "global_batch_size": PAIRS, "micro_batch_size": PAIRS}
    optimizer = {
        "learning_rate": RATE,
        "lr_schedule": "constant",
        "betas": [0.9, 0.999],
        "weight_decay": 0,
    }
    values = {
        "output_dir": folder,
        "objective": "dpo",
        "model": {"name": MODEL},
        "dataset": {"name": str(data), "packing": "none", "shuffle": False, "chat_template": False},
        "training": training | optimizer | {"device": "cpu"},
    }
    with Engine(parse_config(values)) as engine:
        lines = [engine.train_step() for _ in range(steps)]
    return [line["loss"] for line in lines], [line["step_time"] for line in lines[1:]]


def trl(folder: Path, steps: int) -> tuple[list[float], list[float]]:
    import torch
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import DPOConfig, DPOTrainer

    ends: list[float] = []

    class Clock(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            ends.append(time.perf_counter())

    class InOrder(DPOTrainer):
        def _get_train_sampler(self, *_: Any) -> Any:
            return torch.utils.data.SequentialSampler(self.train_dataset)

    config = DPOConfig(
        str(folder),
        max_steps=steps,
        per_device_train_batch_size=PAIRS,
        learning_rate=RATE,
        lr_scheduler_type="constant",
        model_init_kwargs={"dtype": torch.float32},
        gradient_checkpointing=False,
        bf16=False,
        use_cpu=True,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    data = Dataset.from_list(pairs(PAIRS * steps))
    trainer = InOrder(MODEL, args=config, train_dataset=data, callbacks=[Clock()])
    trainer.train()
    losses = [line["loss"] for line in trainer.state.log_history if "loss" in line]
    return losses, [later - earlier for earlier, later in pairwise(ends)]


def race(steps: int) -> list[dict[str, Any]]:
    commands = ([sys.executable, __file__, name, str(steps)] for name in ("lightron", "trl"))
    outputs = (subprocess.check_output(command, text=True) for command in commands)
    return [json.loads(output.splitlines()[-1]) for output in outputs]


if __name__ == "__main__" and sys.argv[1:]:
    with tempfile.TemporaryDirectory() as scratch:
        losses, seconds = {"lightron": lightron, "trl": trl}[sys.argv[1]](
            Path(scratch), int(sys.argv[2])
        )
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(json.dumps({"losses": losses, "speed": PAIRS / median(seconds), "memory": peak}))
elif __name__ == "__main__":
    ours, theirs = race(steps=3)
    for name, each in (("Lightron", ours), ("TRL", theirs)):
        print(
            f"{name}: {each['speed']:.2f} pairs/s ({each['speed'] / theirs['speed']:.2f}x), "
            f"{each['memory']:,.0f} MiB ({each['memory'] / theirs['memory']:.2f}x), "
            f"losses {', '.join(f'{loss:.5f}' for loss in each['losses'])}"
        )
