"""The tuned path's loss beside the plain one's: python benchmarks/tuned_loss.py TEXT [STEPS]

SmolLM2-135M is trained on the packed text twice, on a GPU if there is one: in fp32 with plain
kernels, and in bf16 with compiled layers and fused kernels. It exits with 1 if a step's losses
differ by more than 1%.
"""

import json
import sys
import tempfile
from pathlib import Path

from lightron_core import parse_config, train


def losses(folder: Path, text: str, steps: int, plugins: list[str], precision: str) -> list[float]:
    training = {"seq_length": 256, "global_batch_size": 2, "learning_rate": 1e-4}
    values = {
        "output_dir": folder / precision,
        "plugins": plugins,
        "model": {"name": "HuggingFaceTB/SmolLM2-135M"},
        "dataset": {"name": text, "packing": "concat"},
        "training": training | {"total_steps": steps, "precision": precision, "auto_plugins": []},
        "checkpoint": {"enabled": False},
    }
    train(parse_config(values))
    lines = (folder / precision / "metrics.jsonl").read_text().splitlines()
    return [json.loads(line)["loss"] for line in lines]


def main(text: str, steps: str = "20") -> int:
    with tempfile.TemporaryDirectory() as folder:
        tuned = losses(Path(folder), text, int(steps), ["compile"], "bf16")
        plain = losses(Path(folder), text, int(steps), [], "fp32")
    print("| step | plain | tuned | difference |")
    for step, (exact, found) in enumerate(zip(plain, tuned, strict=True), 1):
        print(f"| {step} | {exact:.4f} | {found:.4f} | {found / exact - 1:+.2%} |")
    return int(
        any(abs(found / exact - 1) > 0.01 for exact, found in zip(plain, tuned, strict=True))
    )


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
