"""All that can be checked on a GPU, within 8 minutes and without a network, in one report.

python benchmarks/gpu_check.py [REPORT]     `make gpu-check` runs it. It exits with 1 on any miss.
"""

import re
import subprocess
import sys
import time
from pathlib import Path

import torch

ROOT = Path(__file__).parents[1]
RACE = ["benchmarks/race.py", "--steps", "5"]
PARTS = {  # each with its share of the time, in seconds
    "Doctor": (50, ["-c", "from lightron_core.cli import main; main()", "doctor"]),
    "Tests": (150, ["-m", "pytest", "-q", "-n", "4", "-m", "gpu", "--tb=short"]),
    "A 1B llama": (180, [*RACE, "gpu"]),
    "fp8": (90, [*RACE, "gpu-fp8"]),
}


def run(seconds: float, arguments: list[str]) -> tuple[bool, str]:
    """`timeout` ends the whole process group, so that no rank keeps the card."""
    command = ["timeout", "--kill-after=2", f"{seconds:.0f}", sys.executable, *arguments]
    done = subprocess.run(
        command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    ending = "\n(out of time)" if done.returncode == 124 else ""
    return done.returncode == 0, done.stdout[-8000:] + ending


def best(report: str, work: str, pattern: str) -> float:
    """The largest figure in the rows of our own contenders."""
    rows = re.findall(rf"^\| {work} \| `.*", report, re.MULTILINE)
    return max((float(found) for row in rows for found in re.findall(pattern, row)[:1]), default=0)


def main(path: str = "gpu-report.md") -> int:
    if not torch.cuda.is_available():
        sys.exit("There is no GPU here.")
    report, passed, deadline = f"# {torch.cuda.get_device_name()}\n", [], time.monotonic()
    for title, (seconds, arguments) in PARTS.items():
        deadline += seconds  # a part may use what those before it have left
        is_fine, output = run(max(1, deadline - time.monotonic()), arguments)
        passed.append(is_fine)
        report += f"\n## {title}: {'ran' if is_fine else 'FAILED'}\n\n```text\n{output}\n```\n"
        Path(path).write_text(report)
    bars = {
        "MFU of the 1B in bf16, in %": (best(report, "1B", r"(\d+)% of"), 50),
        "its speed over compiled transformers": (best(report, "1B", r"([\d.]+)x \("), 1.2),
        "fp8 over bf16 at an 8B's widths": (best(report, "8B-wide", r"([\d.]+)x \("), 1.15),
    }
    report += "\n## Bars for an H100\n\n"
    for name, (found, bar) in bars.items():
        passed.append(found >= bar or "H100" not in torch.cuda.get_device_name())
        report += f"- {name}: {found:g}, against {bar:g}{'' if found >= bar else ', MISSED'}\n"
    Path(path).write_text(report)
    print(report)
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
