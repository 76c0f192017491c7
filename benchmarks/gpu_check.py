"""All that can be checked on one GPU: python benchmarks/gpu_check.py [PART ...] [--into FOLDER]

The parts run in order of their worth, and one's failure costs no other. Each writes its log as it
goes, each contender's figures are recorded when it ends, and each part rewrites report.md.
Parts that are run later add to the same folder. It needs no network, and exits with 1 on any miss.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import torch

ROOT = Path(__file__).parents[1]
_FEWEST_SECONDS = 30  # with less left, a part would not get past its imports
_TESTS = "tests/test_gpu.py", "tests/plugins/kernels/test_attention.py"


class Part(NamedTuple):
    seconds: int
    """The most that it may take."""
    arguments: list[str]


class Bar(NamedTuple):
    name: str
    work: str
    figure: str
    ours: str
    """The contender, or the start of several contenders' names, of which the fastest counts."""
    theirs: str | None
    limit: float


BARS = [
    Bar("MFU of the 1B in bf16", "1B", "MFU", "`", None, 0.5),
    Bar("its speed over compiled transformers'", "1B", "tokens/s", "`", "transformers", 1.2),
    Bar("fp8's speed over bf16's", "8B-wide", "tokens/s", "`[compile, fp8]", "`[compile]", 1.15),
    Bar("LoRA's speed over peft's", "1B-lora", "tokens/s", "`", "transformers", 1.5),
    Bar("LoRA's memory over peft's, at most", "1B-lora", "bytes", "`", "transformers", 0.6),
    Bar("QLoRA's speed over peft's", "1B-qlora", "tokens/s", "`", "transformers", 1.5),
    Bar("QLoRA's memory over peft's, at most", "1B-qlora", "bytes", "`", "transformers", 0.7),
]


def parts(folder: Path, rehearses: bool) -> dict[str, Part]:
    def race(name: str) -> list[str]:
        how = ["--steps", "2", "--rehearse"] if rehearses else ["--steps", "5"]
        return ["benchmarks/race.py", name, "--record", str(folder / "figures.jsonl"), *how]

    def tests(*selection: str) -> list[str]:
        how = ["--collect-only", "-q"] if rehearses else ["-n", "8", "-v", "--tb=short"]
        return ["-m", "pytest", "-m", "gpu", "-p", "no:cacheprovider", *how, *selection, *_TESTS]

    work = "1B rehearsed" if rehearses else "1B"
    trace = str(folder / "trace.json.gz")
    return {
        "doctor": Part(120, ["-c", "from lightron_core.cli import main; main()", "doctor"]),
        "1b": Part(420, race("gpu")),
        "tests": Part(240, tests("-k", "not stacks")),
        "profile": Part(150, ["benchmarks/profile_step.py", work, "compile", "--trace", trace]),
        "stacks": Part(180, tests("-k", "stacks")),
        "lora": Part(300, race("gpu-lora")),
        "qlora": Part(300, race("gpu-qlora")),
        "fp8": Part(200, race("gpu-fp8")),
        "experts": Part(300, race("gpu-experts")),
    }


def run(part: Part, seconds: float, log: Path) -> str:
    """`timeout` ends the whole process group, so that no rank keeps the card."""
    command = ["timeout", "--kill-after=2", f"{seconds:.0f}", sys.executable, "-u", *part.arguments]
    with log.open("w") as stream:
        status = subprocess.run(command, cwd=ROOT, stdout=stream, stderr=stream).returncode
        outcome = {0: "passed", 124: "OUT OF TIME"}.get(status, "FAILED")
        print(f"\n{outcome}", file=stream)
    return outcome


def measured(bar: Bar, figures: list[dict]) -> float | None:
    latest = {each["contender"]: each for each in figures if each["work"].split()[0] == bar.work}

    def fastest(prefix: str) -> float | None:
        lines = [line for name, line in latest.items() if name.startswith(prefix)]
        return max(lines, key=lambda line: line["tokens/s"])[bar.figure] if lines else None

    ours, theirs = fastest(bar.ours), fastest(bar.theirs) if bar.theirs else 1
    return ours / theirs if ours and theirs else None


def write_report(folder: Path, title: str, names: list[str]) -> bool:
    """Returns whether every bar that has a figure is met."""
    record = folder / "figures.jsonl"
    figures = list(map(json.loads, record.read_text().splitlines())) if record.exists() else []
    lines, are_met = [f"# {title}", "", "## Bars for an H100", ""], True
    for bar in BARS:
        if (found := measured(bar, figures)) is None:
            lines.append(f"- {bar.name}: not measured")
            continue
        is_met = found <= bar.limit if bar.figure == "bytes" else found >= bar.limit
        are_met &= is_met
        lines.append(
            f"- {bar.name}: {found:.2f}, against {bar.limit}{'' if is_met else ', MISSED'}"
        )
    for name in names:
        if (log := folder / f"{name}.log").exists():
            lines += ["", f"## {name}", "", "```text", log.read_text()[-8000:].strip(), "```"]
    (folder / "report.md").write_text("\n".join(lines) + "\n")
    return are_met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    names = list(parts(Path(), False))
    parser.add_argument("parts", nargs="*", help=f"among {', '.join(names)}; by default all")
    parser.add_argument("--into", type=Path, default=Path("gpu-report"))
    parser.add_argument("--seconds", type=float, default=1800, help="for all parts together")
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, with tiny work")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(names):
        parser.error(f"there is no part {min(unknown)}")
    if not (arguments.rehearse or torch.cuda.is_available()):
        parser.error("there is no GPU here. --rehearse needs none")
    folder, deadline = arguments.into.resolve(), time.monotonic() + arguments.seconds
    folder.mkdir(parents=True, exist_ok=True)
    title = "A rehearsal on the CPU" if arguments.rehearse else torch.cuda.get_device_name()
    is_fine = are_met = True
    for name in arguments.parts or names:
        part, started = parts(folder, arguments.rehearse)[name], time.monotonic()
        outcome = "NOT RUN, for lack of time"
        if (seconds := min(part.seconds, deadline - started)) >= _FEWEST_SECONDS:
            outcome = run(part, seconds, folder / f"{name}.log")
        print(f"{name}: {outcome} ({time.monotonic() - started:.0f} s)", flush=True)
        is_fine &= outcome == "passed"
        are_met = write_report(folder, title, names)
    print(f"See {folder / 'report.md'}")
    return 0 if is_fine and (are_met or "H100" not in title) else 1


if __name__ == "__main__":
    sys.exit(main())
