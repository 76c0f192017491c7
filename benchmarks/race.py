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
from dataclasses import dataclass, replace
from itertools import chain, zip_longest
from pathlib import Path
from statistics import median, quantiles

import torch
import transformers
from workloads import Workload, workload

from lightron_core.loading.source import resolve_model
from lightron_core.run.machine import cpu_has_bf16, peak_flops
from lightron_core.run.preflight import dry_run

PEER_NAMES = {
    "ddp": "transformers + DDP",
    "fsdp2": "transformers + FSDP2",
    "tp": "transformers + DTensor TP",
    "deepspeed": "DeepSpeed ZeRO-1",
    "alone": "transformers",
    "across": "transformers across documents",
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
    "lora": Race("L-lora", ["ddp"], ["lora, ddp"]),
    "auto": Race("L-auto", ["fsdp2"], ["fsdp2"]),
    "gpu": Race("1B", ["across", "alone"], ["compile", ""]),
    "gpu-lora": Race("1B-lora", ["across"], ["lora, compile", "lora"]),
    "gpu-qlora": Race("1B-qlora", ["across"], ["lora, quantize, compile", "lora, quantize"]),
    "gpu-experts": Race("Mixture", ["across"], ["compile", "compile, fp8"]),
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
            cleanup.callback(process.wait)  # so that it has left the card
            cleanup.callback(process.kill)
            self._ranks.append(process)

    def step(self) -> None:
        for process in self._ranks:
            print(file=process.stdin, flush=True)
        lines = [next((x for x in p.stdout if x.startswith("figures ")), None) for p in self._ranks]
        if None in lines:
            raise ChildProcessError(f"{self.name} has failed")
        seconds, memories = zip(*(json.loads(line[8:]) for line in lines), strict=True)
        self.seconds.append(max(seconds))
        self.memory = max(memories)


def _entries(race: Race, compiled_peers: bool, folder: Path) -> tuple[dict, dict]:
    """The peers' and our own contenders, each with its arguments."""
    work = workload(race.workload)
    modes = ["compiled"] if work.device == "cuda" else ["eager"]
    if compiled_peers and work.device != "cuda":
        modes.append("compiled")
    weights = work.save_weights(folder)
    peers = {
        PEER_NAMES[kind]
        + (" + peft" if work.lora_rank else "")
        + (" + bitsandbytes" if work.is_quantised else "")
        + (", compiled" if mode == "compiled" else ""): [kind, mode, weights]
        for kind in race.peers
        for mode in modes
        if mode == "eager" or kind not in EAGER_ONLY
        if kind != "deepspeed" or importlib.util.find_spec("deepspeed")
        if not work.is_quantised or importlib.util.find_spec("bitsandbytes")
    }
    ours = {}
    for number, plugins in enumerate(race.stacks):
        path = folder / f"{number}.json"
        path.write_text(work.config(folder, plugins, weights).model_dump_json())
        ours[f"`[{plugins}]`"] = ["lightron", str(path)]
    return peers, ours


def _flops_per_token(work: Workload, folder: Path) -> float:
    config = work.config(folder, "")
    model = dry_run(config, resolve_model(config.model), 1).model
    # Frozen matrices get no gradient, which is one of a layer's three products.
    return model.flops_per_token(work.attended_length()) * (2 / 3 if work.lora_rank else 1)


def run(race: Race, steps: int, compiled_peers: bool, folder: Path, record: Path | None) -> bool:
    """Prints a row for each contender, and returns whether all of them finished."""
    work = workload(race.workload)
    peers, ours = _entries(race, compiled_peers, folder)
    entries = peers | ours
    rivals = list(peers) or list(ours)[:1]
    flops = _flops_per_token(work, folder)
    is_bf16 = work.precision == "bf16" or (work.precision == "auto" and cpu_has_bf16())
    kind = torch.device(work.device), torch.bfloat16 if is_bf16 else torch.float32
    # One card cannot hold several contenders, and does not drift as a shared CPU does. There the
    # sides alternate, so that the first two heats already give a ratio.
    order = filter(None, chain.from_iterable(zip_longest(ours, peers)))
    heats = [[name] for name in order] if work.ranks == 1 else [list(entries)]
    rates, finished = [], {}
    for heat in heats:
        with ExitStack() as cleanup:
            running = [
                Contender(n, [race.workload, *entries[n]], work.ranks, cleanup) for n in heat
            ]
            try:
                for _ in range(WARM_UP + steps):
                    for contender in running:
                        contender.step()
                    rates.append(peak_flops(*kind) * work.ranks)
            except (ChildProcessError, BrokenPipeError) as error:
                print(f"{race.workload}: {error}", flush=True)
                continue
        for each in running:
            speed = work.rows * work.length / median(each.seconds[WARM_UP:])
            finished[each.name] = each, speed, speed * flops / median(rates)
            if record:
                figures = {"tokens/s": speed, "bytes": each.memory, "MFU": finished[each.name][2]}
                with record.open("a") as stream:
                    line = {"work": race.workload, "contender": each.name, **figures}
                    print(json.dumps(line), file=stream)

    if beaten := [finished[name] for name in rivals if name in finished]:
        best = max(beaten, key=lambda result: result[1])[0]
        for each, speed, share in (finished[name] for name in entries if name in finished):
            print(
                f"| {race.workload} | {each.name} | {speed:,.0f} | "
                f"{ratio(best.seconds, each.seconds)} | "
                f"{each.memory / 2**20:,.0f} | {each.memory / best.memory:.2f}x | "
                f"{share:.0%} of {median(rates) / 1e9:,.0f} |",
                flush=True,
            )
    return len(finished) == len(entries)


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
    parser.add_argument("--record", type=Path, help="append each contender's figures as JSON")
    parser.add_argument("--rehearse", action="store_true", help="on tiny work, and on the CPU")
    arguments = parser.parse_args()
    if unknown := set(arguments.races) - set(RACES):
        parser.error(f"there is no race {min(unknown)}")
    torch.set_num_threads(1)
    print(f"torch {torch.__version__}, transformers {transformers.__version__}\n")
    print("| work | contender | tokens/s | ratio | peak MiB a rank | ratio | of matmul GFLOP/s |")
    print("| --- " * 7 + "|")
    finished = []
    for name in arguments.races or [name for name in RACES if "gpu" not in name]:
        race = RACES[name]
        if arguments.rehearse:
            race = replace(race, workload=f"{race.workload} rehearsed")
        with tempfile.TemporaryDirectory() as folder:
            how = arguments.steps, arguments.compiled_peers, Path(folder), arguments.record
            finished.append(run(race, *how))
    sys.exit(0 if all(finished) else 1)


if __name__ == "__main__":
    main()
