"""Time and memory of preparing text: python benchmarks/corpus.py [--tokenizer NAME] [MB ...]"""

import argparse
import json
import os
import resource
import tempfile
import time
from itertools import cycle
from pathlib import Path

from lightron_core.config import Config, parse_config
from lightron_core.data.corpus import Corpus
from lightron_core.data.inputs import training_inputs
from lightron_core.loading.source import resolve_model
from lightron_core.testing import World, run_ranks


def write_text(path: Path, megabytes: int) -> None:
    """The standard library, over and over, in documents of 4,000 characters."""
    config = parse_config(
        {"model": {"config": {"model_type": "llama"}}, "dataset": {"name": "builtin:python"}}
    )
    [library] = training_inputs(config, resolve_model(config.model))
    files = library.records.read()
    text = "".join(record.values["text"] for record in files)
    lines = [json.dumps({"text": text[at : at + 4000]}) + "\n" for at in range(0, len(text), 4000)]
    with path.open("w") as file:
        for line in cycle(lines):
            file.write(line)
            if file.tell() > megabytes * 10**6:
                break


def prepare(world: World, config: Config) -> str:
    source = resolve_model(config.model)
    start = time.perf_counter()
    corpus = Corpus(config, source)
    prepared = time.perf_counter()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    for place in range(2000):
        corpus.training_row(place)
    row = (time.perf_counter() - prepared) / 2000
    return (
        f"{prepared - start:.0f} s, peak {peak / 1024:.0f} MiB; a row then takes {row * 1e6:.0f} µs"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("megabytes", nargs="*", type=int, default=[100, 1000])
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M")
    arguments = parser.parse_args()
    for size in arguments.megabytes:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["LIGHTRON_CACHE"] = folder
            data = Path(folder) / "text.jsonl"
            write_text(data, size)
            model = {"config": {"model_type": "llama"}, "tokenizer": arguments.tokenizer}
            config = parse_config({"model": model, "dataset": {"name": str(data)}})
            print(f"{size} MB: {run_ranks(prepare, 1, config)[0]}", flush=True)
