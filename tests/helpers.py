import json
import os
import random
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
import torch
import transformers
import yaml

from lightron_core.api.family import FAMILIES, LastResort
from lightron_core.checkpoint.folder import checkpoint_in
from lightron_core.checkpoint.storage import Reader
from lightron_core.engine.trainer import Trainer
from lightron_core.loading.source import resolve_model
from lightron_core.run import loop
from lightron_core.run.preflight import dry_run
from lightron_core.testing import make_trainer, run_ranks

ROOT = Path(__file__).parents[1]
LIGHTRON = str(Path(sys.executable).with_name("lightron"))
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1"]
SEVEN = ["tp", "cp-ulysses", "cp-ring", "ep", "pp", "fsdp2", "ddp"]
OWN_FAMILIES = {
    name: kind for name, kind in FAMILIES.bundled().items() if not issubclass(kind, LastResort)
}
ALL_SEVEN = (
    "tp: {size: 2, sequence_parallel: true}, cp-ulysses 2, cp-ring 2, ep 4, pp 2, fsdp2 2, ddp 2"
)
GPT2 = {
    "model_type": "gpt2",
    "vocab_size": 53,
    "n_embd": 24,
    "n_head": 3,
    "n_layer": 2,
    "bos_token_id": 0,
    "eos_token_id": 0,
}


def stack(text):
    """A `plugins` list from YAML, where a bare `tp 2` stands for `tp: {size: 2}`."""
    plugins = []
    for item in yaml.safe_load(f"[{text}]"):
        if isinstance(item, str) and " " in item:
            name, size = item.split()
            plugins.append({name: {"size": int(size)}})
        else:
            plugins.append(item)
    return plugins


def quick_only(cases, *quick):
    """The cases for `parametrize`. All are marked slow but those at the indices `quick`."""
    return [
        pytest.param(
            *(case if isinstance(case, tuple) else [case]),
            marks=[] if index in quick else pytest.mark.slow,
        )
        for index, case in enumerate(cases)
    ]


def fault(kind, *steps, plugin="Fault", **options):
    return {f"{ROOT}/tests/planted.py:{plugin}": {"fault": kind, "steps": list(steps), **options}}


def check_stack(config, ranks):
    return dry_run(config, resolve_model(config.model), ranks)


def metrics(config, key="loss"):
    def strict(word):
        raise ValueError(f"{word} is not JSON")

    lines = (config.output_dir / "metrics.jsonl").read_bytes().splitlines()
    return [
        line for line in (json.loads(each, parse_constant=strict) for each in lines) if key in line
    ]


def losses(config):
    return [line["loss"] for line in metrics(config)]


def stored(run):
    """Every tensor of the newest checkpoint."""
    reader = Reader(checkpoint_in(run), checked=False)
    return {key: reader.whole(key) for key in reader.shapes}


def checkpoints(config):
    return sorted(path.name for path in (config.output_dir / "checkpoints").glob("*"))


def write_config(config, path):
    path.write_text(yaml.safe_dump(config.model_dump(mode="json")))
    return str(path)


def write_jsonl(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


def run(*command, **how):
    words = [str(word) for word in command]
    return subprocess.run(words, capture_output=True, text=True, timeout=300, **how)


def save_reference(values, folder, **how):
    """A transformers model with random weights, norms and biases, saved in `folder`."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**values)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder, **how)
    return load_reference(folder)


def load_reference(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder,
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    assert not any(report.values()), report
    return model


@contextmanager
def started(*command, **how):
    """A process with all that it starts, none of which outlives the test."""
    process = psutil.Popen([str(word) for word in command], start_new_session=True, **how)
    try:
        yield process
    finally:
        kill_tree(process)


def kill_tree(process):
    with suppress(psutil.NoSuchProcess):
        for each in [process, *process.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                each.kill()
    process.wait()


def wait_for(condition):
    deadline = time.monotonic() + 240
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def _train_and_listen(world, config):
    """The ranks' own output does not reach pytest."""
    with (config.output_dir.parent / "console").open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    return loop.train(world, config)


def console_of(config, ranks=1):
    """Trains, and returns what was shown."""
    (console := config.output_dir.parent / "console").unlink(missing_ok=True)
    run_ranks(_train_and_listen, ranks, config)
    return console.read_text()


def split_backward(world, config):
    """The share of the layers' matrices that have a gradient after each part of backward."""
    trainer = make_trainer(world, config)
    row = {"input_ids": [1, 2, 3], "targets": [2, 3, 4], "positions": [0, 1, 2]}
    step, [chunk] = trainer.start_step(1, [[row]], training=True), trainer.ctx.chunks
    matrices = [e.tensor for e in trainer.ctx.ledger if "layers" in e.name and len(e.shape) > 1]
    step.forward(chunk, 0)
    counts = []
    for part in ("inputs", "weights"):
        step.backward(chunk, 0, part=part)
        counts.append(sum(matrix.grad is not None for matrix in matrices) / len(matrices))
    return counts


def random_data(path, count, seed=0, padding=0):
    rng = random.Random(seed)
    lengths = (rng.randint(2, 30) for _ in range(count))
    records = [
        {"input_ids": [rng.randrange(53) for _ in range(n)], "pad": "x" * padding} for n in lengths
    ]
    return write_jsonl(path, records)


def train_until_killed(world, config, victim, delay, kill_file=None):
    """The victim is killed `delay` seconds into its first step, or once `kill_file` is made."""

    def kill():
        deadline = time.monotonic() + delay
        wait_for(lambda: time.monotonic() > deadline or (kill_file and kill_file.exists()))
        if kill_file:
            kill_file.unlink(missing_ok=True)
        os.kill(os.getpid(), signal.SIGKILL)

    def start_timer(*arguments, **named):
        Trainer.start_step = start_step
        threading.Thread(target=kill).start()
        return start_step(*arguments, **named)

    if world.rank == victim:
        start_step, Trainer.start_step = Trainer.start_step, start_timer
    return loop.train(world, config)
