"""Each objective's activation memory with a vocabulary of 128k, against next-token's."""

import json
import random
import tempfile
from pathlib import Path

from memory import measure
from workloads import Workload, llama

from lightron_core import Engine, export
from lightron_core.testing import run_ranks

WORK = Workload(llama(128256, 128, 352, 4, 4, 2, tied=True), rows=1, micro_batch=1, length=2048)


def main(folder: Path) -> None:
    config = WORK.config(folder, "")
    [ids] = WORK.examples()
    with Engine(config.changed(output_dir=folder / "teacher-run")) as engine:
        teacher = export(engine.save(), folder / "teacher")
    half = len(ids) // 2
    weights = [random.random() for _ in ids]
    pair = {"prompt": ids[:1], "chosen": ids[1:half], "rejected": ids[half + 1 :]}
    trials = {
        "next-token": ({}, {"input_ids": ids}),
        "next-token, weighted": (
            {"weights": "w", "z_loss": 0.01},
            {"input_ids": ids, "w": weights},
        ),
        "dpo": ({}, pair),
        "distill": ({"teacher": str(teacher)}, {"input_ids": ids}),
        "policy-gradient": ({"kl_weight": 0.1}, {"input_ids": ids, "advantage": 1}),
    }
    peaks = []
    for name, (options, example) in trials.items():
        data = folder / f"{len(peaks)}.jsonl"
        data.write_text(json.dumps(example))
        trial = config.changed(
            objective={name.partition(",")[0]: options}, dataset={"name": str(data)}
        )
        peaks.append(run_ranks(measure, 1, trial)[0][1])
        print(f"{name}: {peaks[-1] / 2**20:.0f} MiB, {peaks[-1] / peaks[0]:.2f}x", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
