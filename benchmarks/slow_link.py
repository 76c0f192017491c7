"""How much a link of 1 Gbit/s slows each stack: python benchmarks/slow_link.py [NAME ...]

It runs in a network namespace of its own, whose loopback it throttles for every other step. That
needs `unshare`, `ip` and `tc`, and root or user namespaces. The last column is `lightron plan`'s
prediction for such a link.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median

from race import PEER_NAMES, WARM_UP, Contender, ratio
from workloads import WORKLOADS

from lightron_plugins.commands.plan.machines import Machine
from lightron_plugins.commands.plan.planner import make_plan

STACKS = {
    "ddp": ("S", "ddp"),
    "fsdp2": ("S", "fsdp2"),
    "tp": ("S", "tp: {sequence_parallel: true}"),
    "cp-ulysses": ("S", "cp-ulysses"),
    "cp-ring": ("S", "cp-ring"),
    "ep": ("M", "ep, ddp"),
    "pp": ("S", "pp"),
}
PEERS = {f"peer-{kind}": kind for kind in ("ddp", "fsdp2", "tp")}
_OUTER_NETWORK = "LIGHTRON_OUTER_NETWORK"


@contextmanager
def throttled():
    shape = ["tbf", "rate", "1gbit", "burst", "1mb", "latency", "500ms"]
    subprocess.run(["tc", "qdisc", "add", "dev", "lo", "root", *shape], check=True)
    yield
    subprocess.run(["tc", "qdisc", "del", "dev", "lo", "root"], check=True)


def predicted(config, free_seconds: float) -> str:
    """On a machine as fast as the free step shows. Both directions share the loopback's rate."""
    link = {"inner_gb_per_s": 1e6, "outer_gb_per_s": 1e6}
    machine = Machine(memory_gib=100, tflops=1, **link)
    tflops = make_plan(config, 2, machine)["estimated_step_seconds"] / free_seconds
    slow = machine.model_copy(update={"tflops": tflops, "inner_gb_per_s": 0.125 / 2})
    return f"{make_plan(config, 2, slow)['estimated_step_seconds'] / free_seconds:.2f}x"


def measure(name: str, turns: int, folder: Path) -> str:
    config = None
    if name in PEERS:
        work = "S"
        label = PEER_NAMES[PEERS[name]]
        arguments = [PEERS[name], "eager"]
    else:
        work, plugins = STACKS.get(name, ("S", name))
        config = WORKLOADS[work].config(folder, plugins)
        path = folder / "config.json"
        path.write_text(config.model_dump_json())
        label = f"`[{plugins}]`"
        arguments = ["lightron", str(path)]
    with ExitStack() as cleanup:
        contender = Contender(label, [work, *arguments], 2, cleanup)
        for _ in range(WARM_UP):
            contender.step()
        for _ in range(turns):
            contender.step()
            with throttled():
                contender.step()
    warm, timed = contender.seconds[:WARM_UP], contender.seconds[WARM_UP:]
    free, slow = timed[::2], timed[1::2]
    prediction = predicted(config, median(free)) if config else "-"
    slowdown = ratio(warm + slow, warm + free)
    return f"| {work} | {label} | {median(free):.1f} | {slowdown} | {prediction} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"among {', '.join([*STACKS, *PEERS])}, or stacks")
    parser.add_argument("--turns", type=int, default=5)
    arguments = parser.parse_args()
    network = str(Path("/proc/self/ns/net").readlink())
    if os.environ.get(_OUTER_NETWORK, network) == network:  # never throttle the machine's own
        own = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
        variables = {_OUTER_NETWORK: network, "GLOO_SOCKET_IFNAME": "lo"}
        sys.exit(
            subprocess.run([*own, sys.executable, *sys.argv], env=os.environ | variables).returncode
        )
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    print("| work | contender | seconds a step, free | on the slow link | predicted |")
    print("| --- " * 5 + "|")
    for name in arguments.names or [*STACKS, *PEERS]:
        with tempfile.TemporaryDirectory() as folder:
            print(measure(name, arguments.turns, Path(folder)), flush=True)


if __name__ == "__main__":
    main()
