"""QLoRA against LoRA in fp32, and against peft with bitsandbytes: python benchmarks/qlora.py

Each contender trains SmolLM2-360M-Instruct on 2 rows of 256, in a process of its own with every
core, and recomputes every layer. They take turns. Memory is the process's peak, loading included.
"""

import argparse
import importlib.util
import multiprocessing
import random
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from multiprocessing.connection import Connection
from statistics import median

import torch

from lightron_core import Engine, parse_config
from lightron_core.run.machine import peak_memory

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
TARGETS = ["q_proj", "k_proj", "v_proj", "o_proj"]
BASELINE, PEER = "`[lora, recompute]`", "peft + bitsandbytes"
STACKS = {
    BASELINE: ["lora", "recompute"],
    "`[lora, quantize, recompute]`": ["lora", "quantize", "recompute"],
}
_RNG = random.Random(0)
ROWS = [[_RNG.randrange(49152) for _ in range(256)] for _ in range(2)]


def ours(plugins: list[str], folder: str, cleanup: ExitStack) -> Callable[[], float]:
    training = {"seq_length": 256, "micro_batch_size": 2, "precision": "fp32", "device": "cpu"}
    values = {"output_dir": folder, "plugins": plugins, "model": {"name": MODEL}}
    engine = cleanup.enter_context(Engine(parse_config(values | {"training": training})))

    def step() -> float:
        loss = engine.forward_backward([{"input_ids": ids} for ids in ROWS])["loss"]
        engine.update()
        return loss

    return step


def theirs() -> Callable[[], float]:
    import peft
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    four_bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    base = transformers.AutoModelForCausalLM.from_pretrained(
        MODEL, dtype=torch.float32, quantization_config=four_bits, device_map="cpu"
    )
    base.activation_checkpointing_enable()
    model = peft.get_peft_model(base, peft.LoraConfig(r=8, lora_alpha=16, target_modules=TARGETS))
    trained = [each for each in model.train().parameters() if each.requires_grad]
    optimizer, ids = torch.optim.AdamW(trained, 3e-4, fused=True), torch.tensor(ROWS)

    def step() -> float:
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def serve(name: str, folder: str, pipe: Connection) -> None:
    """Runs a step each time that it is asked."""
    with ExitStack() as cleanup:
        step = theirs() if name == PEER else ours(STACKS[name], folder, cleanup)
        while pipe.recv():
            started = time.perf_counter()
            loss = step()
            pipe.send((time.perf_counter() - started, peak_memory(torch.device("cpu")), loss))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=4, help="timed, after the first")
    turns = parser.parse_args().turns
    names = [*STACKS, *([PEER] if importlib.util.find_spec("bitsandbytes") else [])]
    context, pipes = multiprocessing.get_context("spawn"), {}
    figures: dict[str, list[tuple[float, int, float]]] = {name: [] for name in names}
    with tempfile.TemporaryDirectory() as folder:
        for number, name in enumerate(names):
            pipes[name], other_end = context.Pipe()
            context.Process(
                target=serve, args=(name, f"{folder}/{number}", other_end), daemon=True
            ).start()
            other_end.close()
        for name in names * (turns + 1):
            pipes[name].send(True)
            figures[name].append(pipes[name].recv())
        for pipe in pipes.values():
            pipe.send(False)
        for process in multiprocessing.active_children():
            process.join()
    print("| contender | first loss | seconds a step | ratio | peak MiB | ratio |")
    print("| --- " * 6 + "|")
    for name, own in figures.items():
        ratios = [a[0] / b[0] for a, b in zip(own, figures[BASELINE], strict=True)][1:]
        memory, seconds = own[-1][1], median(each[0] for each in own[1:])
        slower = f"{median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
        size = f"{memory / 2**20:,.0f} | {memory / figures[BASELINE][-1][1]:.2f}x"
        print(f"| {name} | {own[0][2]:.5f} | {seconds:.1f} | {slower} | {size} |")


if __name__ == "__main__":
    main()
