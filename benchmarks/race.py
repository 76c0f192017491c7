"""Lightron against its peers: python benchmarks/race.py [RACE ...] [--steps N] [--compiled-peers]

A shared machine drifts, so all contenders of a race stay alive and take turns, one step each. A
ratio is the median over those turns, against the fastest of the peers, with the middle half of
the turns' ratios after it. On the CPU, all start from the same pretrained weights.
"""

import argparse
import importlib.util
import json
import os
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from statistics import median, quantiles

import torch
import transformers
from workloads import WORKLOADS

from lightron_core.loading.source import resolve_model
from lightron_core.run.machine import peak_flops
from lightron_core.run.preflight import dry_run

PEER_NAMES = {
    "ddp": "transformers + DDP",
    "fsdp2": "transformers + FSDP2",
    "tp": "transformers + DTensor TP",
    "deepspeed": "DeepSpeed ZeRO-1",
    "alone": "transformers",
}
WARM_UP = 2  # the second step is the first to start with the optimizer's state in memory
EAGER_ONLY = ("deepspeed", "tp")  # compiled layers under DTensor's TP fail in backward


@dataclass(frozen=True)
class Race:
    workload: str
    peers: list[str]
    """Without any, the first stack is the one to beat."""
    stacks: list[str]


RACES = {
    "ddp": Race("S", ["ddp", "deepspeed"], ["ddp"]),
    "fsdp2": Race("S", ["fsdp2"], ["fsdp2", "shm, fsdp2"]),
    "tp": Race("S", ["tp"], ["tp"]),
    "experts": Race("M", ["ddp"], ["ddp", "ep, ddp"]),
    "large": Race("L", ["fsdp2"], ["fsdp2"]),
    "gemma": Race("Gemma", ["ddp"], ["ddp"]),
    "deepseek": Race("DeepSeek", ["ddp"], ["ddp"]),
    "qwen": Race("Qwen", ["ddp"], ["ddp"]),
    "context": Race("S", [], ["ddp", "cp-ulysses", "cp-ring"]),
    "pipeline": Race("S1", [], ["ddp", "pp", "pp: {schedule: zero-bubble}"]),
    "gpu": Race("1B", ["alone"], ["", "compile"]),
    "gpu-fp8": Race("8B-wide", [], ["compile", "compile, fp8"]),
}


class Contender:
    def __init__(self, name: str, arguments: list[str], ranks: int, cleanup: ExitStack) -> None:
        self.name = name
        self.seconds: list[float] = []
        self.memory = 0
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "OMP_NUM_THREADS": 1}
        self._ranks = []
        for rank in range(ranks):
            own = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
            process = subprocess.Popen(
                [sys.executable, Path(__file__).with_name("contenders.py"), *arguments],
                env=os.environ | {key: str(value) for key, value in (shared | own).items()},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                bufsize=1,
            )
            cleanup.callback(process.kill)
            self._ranks.append(process)

    def step(self) -> None:
        for process in self._ranks:
            print(file=process.stdin, flush=True)
        lines = [next((x for x in p.stdout if x.startswith("figures ")), None) for p in self._ranks]
        if None in lines:
            sys.exit(f"{self.name} has failed")
        seconds, memories = zip(*(json.loads(line[8:]) for line in lines), strict=True)
        self.seconds.append(max(seconds))
        self.memory = max(memories)


def run(
    race: Race, steps: int, compiled_peers: bool, folder: Path
) -> dict[str, tuple[float, float]]:
    """Prints a row for each contender. Returns its tokens a second and its share of the peak."""
    work = WORKLOADS[race.workload]
    device = torch.device(work.device)
    dtype = torch.bfloat16 if work.device == "cuda" else torch.float32
    modes = ["compiled"] if work.device == "cuda" else ["eager"]
    if compiled_peers and work.device != "cuda":
        modes.append("compiled")
    entries = {
        PEER_NAMES[kind] + (", compiled" if mode == "compiled" else ""): [kind, mode]
        for kind in race.peers
        for mode in modes
        if mode == "eager" or kind not in EAGER_ONLY
        if kind != "deepspeed" or importlib.util.find_spec("deepspeed")
    }
    rivals = len(entries) or 1
    weights = work.save_weights(folder)
    entries = {name: [*arguments, weights] for name, arguments in entries.items()}
    for number, plugins in enumerate(race.stacks):
        config = work.config(folder, plugins, weights)
        path = folder / f"{number}.json"
        path.write_text(config.model_dump_json())
        entries[f"`[{plugins}]`"] = ["lightron", str(path)]

    rates, contenders = [], []
    # One card cannot hold several contenders, and does not drift as a shared CPU does.
    heats = [[name] for name in entries] if work.device == "cuda" else [list(entries)]
    for heat in heats:
        with ExitStack() as cleanup:
            running = [
                Contender(n, [race.workload, *entries[n]], work.ranks, cleanup) for n in heat
            ]
            for _ in range(WARM_UP + steps):
                for contender in running:
                    contender.step()
                rates.append(peak_flops(device, dtype) * work.ranks)
        contenders += running

    alone = config.changed(plugins=[])
    flops = dry_run(alone, resolve_model(config.model), 1).model.flops_per_token(work.length)
    best = min(contenders[:rivals], key=lambda each: median(each.seconds[WARM_UP:]))
    results = {}
    for each in contenders:
        speed = work.rows * work.length / median(each.seconds[WARM_UP:])
        share = speed * flops / median(rates)
        results[each.name] = speed, share
        print(
            f"| {race.workload} | {each.name} | {speed:,.0f} | "
            f"{ratio(best.seconds, each.seconds)} | "
            f"{each.memory / 2**20:,.0f} | {each.memory / best.memory:.2f}x | "
            f"{share:.0%} of {median(rates) / 1e9:,.0f} |",
            flush=True,
        )
    return results


def ratio(numerators: list[float], denominators: list[float]) -> str:
    turns = list(zip(numerators, denominators, strict=True))[WARM_UP:]
    low, middle, high = quantiles([a / b for a, b in turns], method="inclusive")
    return f"{middle:.2f}x ({low:.2f} to {high:.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "races", nargs="*", help=f"among {', '.join(RACES)}; by default those of the CPU"
    )
    parser.add_argument("--steps", type=int, default=9, help="timed, after the warm-up")
    parser.add_argument("--compiled-peers", action="store_true", help="race them compiled too")
    arguments = parser.parse_args()
    if unknown := set(arguments.races) - set(RACES):
        parser.error(f"there is no race {min(unknown)}")
    torch.set_num_threads(1)
    print(f"torch {torch.__version__}, transformers {transformers.__version__}\n")
    print("| work | contender | tokens/s | ratio | peak MiB a rank | ratio | of matmul GFLOP/s |")
    print("| --- " * 7 + "|")
    for name in arguments.races or [name for name in RACES if "gpu" not in name]:
        with tempfile.TemporaryDirectory() as folder:
            run(RACES[name], arguments.steps, arguments.compiled_peers, Path(folder))


if __name__ == "__main__":
    main()
