"""Checks for the kinds of component that stand beside the step. Each raises AssertionError."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from lightron_core.cli.command import COMMANDS
from lightron_core.config.loading import parse_config
from lightron_core.config.options import PluginChoice
from lightron_core.config.schema import Config
from lightron_core.console import Console
from lightron_core.data.examples import Record, Tokens
from lightron_core.data.inputs import training_inputs
from lightron_core.loading.configs import FORMATS
from lightron_core.loading.source import resolve_model
from lightron_core.model import operations
from lightron_core.model.kernels import KERNELS
from lightron_core.run import loop
from lightron_core.run.jobs import run_training
from lightron_core.run.launch import run_ranks
from lightron_core.run.metrics import read_metrics
from lightron_core.run.preflight import dry_run
from lightron_core.run.reporters import make_reporters
from lightron_core.run.world import World
from lightron_core.testing.tiny import tiny_config

_NOT_IMPORTED = (
    "import sys, lightron_core.cli as c; c.COMMANDS.find(sys.argv[1]); print(*sys.modules)"
)


def check_source(dataset: Mapping[str, Any]) -> None:
    """`dataset` has a config's keys for some data that the source reads, `name` among them.

    Each reading and a stream must give the same records, and a resume the same run.
    """
    with tempfile.TemporaryDirectory() as scratch:
        config = _on_data(Path(scratch), dataset)
        [first], [second] = (training_inputs(config, resolve_model(config.model)) for _ in range(2))
        records = _values(first.records.read())
        _expect(bool(records), "it gives no record")
        _expect(records == _values(second.records.read()), "two readings give other records")
        keys = [json.dumps(each.records.key()) for each in (first, second)]
        _expect(keys[0] == keys[1], "its key changes although the data does not")
        shards = (part.read(n) for part in first.records.parts() for n in range(part.shards))
        _expect(records == _values(chain(*shards)), "its shards do not add up to its records")
        _check_runs_agree(config)


def check_form(choice: Any, records: Sequence[Mapping[str, Any]], **changes: Any) -> None:
    """An example must depend on its record alone. `changes` are as in `tiny_config`."""
    with tempfile.TemporaryDirectory() as scratch:
        (file := Path(scratch, "records.jsonl")).write_text("\n".join(map(json.dumps, records)))
        config = _on_data(Path(scratch), {"name": str(file), "form": choice}, **changes)
        [data] = training_inputs(config, resolve_model(config.model))
        read = list(data.records.read())
        together = _examples(data.encode(read))
        apart = [each for record in reversed(read) for each in _examples(data.encode([record]))]
        _expect(bool(together), "it makes no example")
        _expect(together == apart[::-1], "an example depends on other records, or on chance")
        _check_runs_agree(config)


def check_reporter(choice: Any, folder: Path) -> Config:
    """Train with it in `folder`, with evaluations and a resume. Returns the run's config."""
    sections = {"logging": {"reporters": [choice]}, "eval": {"holdout": 0.2, "interval": 2}}
    config = tiny_config(folder, [], "llama", **sections)
    for steps in (2, 4):
        leg = config.changed(training={"total_steps": steps})
        [failures] = run_ranks(_failures_of_reporters, 1, leg)
        _expect(not failures, " ".join(failures))
    return config


def check_kernel(choice: Any, device: str = "cpu") -> None:
    """Prove each kernel of a set that loads on `device`, in each of its dtypes."""
    on, proofs = torch.device(device), 0
    with tempfile.TemporaryDirectory() as scratch:
        config = tiny_config(Path(scratch), [], model_config={"head_dim": 64})
        modules = dry_run(config, resolve_model(config.model), 1).model.modules()
    variants = {need[0]: need[1:] for each in modules for need in getattr(each, "operations", ())}
    variants[operations.capped_attention] = variants[operations.attention]
    for operation, kernel in KERNELS.make(PluginChoice.model_validate(choice), "kernels").offers():
        for dtype in kernel.dtypes if on.type != "cpu" or kernel.serves_cpu else ():
            found = operation.first_that_passes([kernel], on, dtype, variants.get(operation, ()))
            _expect(not found.failures, " ".join(found.failures))
            proofs += found.name != "plain"
    _expect(proofs > 0, f"none of its kernels loads on {device}")


def check_format(choice: Any, values: dict[str, Any]) -> Config:
    """`values` are a config in the format. Returns its translation."""
    foreign = FORMATS.make(PluginChoice.model_validate(choice), "format")
    _expect(foreign.recognises(values), "it does not recognise the config")
    config = parse_config(foreign.translate(values, Path("config.yaml")))
    misspelt: dict[str, Any] = config.model_dump(mode="json") | {"trainig": {}}
    _expect(not foreign.recognises(misspelt), "it takes one of Lightron's configs for its own")
    return config


def check_command(name: str, *arguments: object) -> str:
    """Run `lightron NAME ARGUMENTS`, and return what it prints. Its help must not need torch."""
    _expect(bool(COMMANDS.find(name).component.__doc__), "it has no docstring, and so no help")
    _expect("torch" not in _python(_NOT_IMPORTED, name).split(), "its module imports torch")
    return _python("import lightron_core.cli as c; c.main()", name, *arguments)


def _expect(holds: bool, otherwise: str) -> None:
    if not holds:
        raise AssertionError(otherwise)


def _on_data(folder: Path, dataset: Mapping[str, Any], **changes: Any) -> Config:
    sections = {"training": {"seq_length": 256}, "model_config": {"vocab_size": 257}} | changes
    config = tiny_config(folder, [], "llama", **sections)
    return config.changed(dataset={"shuffle": False, **dataset})


def _values(records: Iterable[Record]) -> list[str]:
    return [repr(record.values) for record in records]


def _examples(encoded: list[tuple[str, Tokens]]) -> list[list[Any]]:
    arrays = ((each.ids, each.labels, *each.fields.values()) for _, each in encoded)
    return [[None if array is None else array.tobytes() for array in own] for own in arrays]


def _check_runs_agree(config: Config) -> None:
    """A run on the cache, and a streamed one that is stopped and resumed."""
    streamed = config.changed(
        output_dir=config.output_dir / "streamed", dataset={"streaming": True}
    )
    for leg in (config, streamed.changed(training={"total_steps": 2}), streamed):
        run_training(leg)
    losses = [[line["loss"] for line in read_metrics(c.output_dir)] for c in (config, streamed)]
    torch.testing.assert_close(*losses, rtol=0, atol=1e-10)


class _KeepsWarnings(Console):
    def __init__(self) -> None:
        super().__init__()
        self.warnings: list[str] = []

    def warn(self, text: str) -> None:
        self.warnings.append(text)


def _failures_of_reporters(world: World, config: Config) -> list[str]:
    world.console = console = _KeepsWarnings()
    loop.train(world, config)
    names = tuple(f"{each.name} " for each in make_reporters(config.logging.reporters))
    return [warning for warning in console.warnings if warning.startswith(names)]


def _python(code: str, *arguments: object) -> str:
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    words = [sys.executable, "-c", code, *map(str, arguments)]
    done = subprocess.run(words, capture_output=True, text=True, env=environment)
    _expect(not done.returncode, f"it ended with {done.returncode}: {done.stdout}{done.stderr}")
    return done.stdout
