"""A step on pictures, against transformers with padding: python benchmarks/vision.py [RACE ...]

Both sides train SmolVLM-256M-Instruct in one process with every core, from the files to the update.
A step has six conversations with 0, 1 or 2 pictures of 640 by 480. Each picture is one tile, since
the published 13 would take minutes and 8 GiB for each.
"""

import json
import random
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image
from transformers.image_utils import load_image
from turns import main, report

from lightron_core import Engine, parse_config

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTIONS = json.loads(Path(__file__).with_name("gsm8k_questions.json").read_bytes())["questions"]
COUNTS, RATE = [0, 1, 2, 0, 1, 2], 1e-6
PROCESSOR = {"do_image_splitting": False}
RACES = {"all-trained": [], "frozen-tower": ["vision_model"]}
"""Each with what it freezes."""


def write_conversations(folder: Path) -> list[dict[str, Any]]:
    """Their answers have one to four of the questions as their text."""
    rng, records = random.Random(0), []
    for number, count in enumerate(COUNTS):
        files = [str(folder / f"{number}-{n}.jpg") for n in range(count)]
        for file in files:
            Image.frombytes("RGB", (32, 24), rng.randbytes(2304)).resize((640, 480)).save(file)
        question = [*[{"type": "image"}] * count, {"type": "text", "text": rng.choice(QUESTIONS)}]
        answer = [{"type": "text", "text": " ".join(rng.sample(QUESTIONS, rng.randint(1, 4)))}]
        turns = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        records.append({"messages": turns, "images": files})
    (folder / "data.jsonl").write_text("\n".join(map(json.dumps, records)))
    return records


def race(name: str, folder: Path, precision: str, turns: int) -> None:
    records, frozen = write_conversations(folder), RACES[name]
    processor = transformers.AutoProcessor.from_pretrained(MODEL, **PROCESSOR)
    model = transformers.AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)
    for part in frozen:
        getattr(model.model, part).requires_grad_(False)
    optimizer = torch.optim.AdamW(model.train().parameters(), RATE, fused=True)
    first_losses = {}

    def theirs() -> float:
        texts = [processor.apply_chat_template(each["messages"]) for each in records]
        images = [list(map(load_image, each["images"])) for each in records]
        inputs = processor(images, texts, padding=True, padding_side="right", return_tensors="pt")
        labels = inputs.input_ids.masked_fill(inputs.attention_mask == 0, -100)
        for row, text in zip(labels, texts, strict=True):
            answer = processor.tokenizer(text.rpartition("Assistant:")[2]).input_ids
            end = int((row != -100).sum())
            row[: end - len(answer)] = row[end - 1] = -100  # a line break follows the turn's end
        with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bf16"):
            loss = model(**inputs, labels=labels, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        first_losses.setdefault("theirs", loss.item())
        return 60 * len(records)

    def ours() -> float:
        first_losses.setdefault("ours", engine.train_step()["loss"])
        return 60 * len(records)

    training = {"seq_length": 2048, "global_batch_size": 1, "precision": precision, "device": "cpu"}
    values = {
        "output_dir": folder / "run",
        "model": {"name": MODEL, "processor": PROCESSOR, "frozen": frozen},
        "dataset": {"name": str(folder / "data.jsonl"), "packing": "whole"},
        "training": training | {"learning_rate": RATE, "lr_schedule": "constant"},
    }
    with Engine(parse_config(values)) as engine:
        report(f"pictures, {name}", "conversations a minute", ours, theirs, turns)
    if abs(first_losses["ours"] / first_losses["theirs"] - 1) > (
        2e-2 if precision == "bf16" else 1e-4
    ):
        raise SystemExit(f"The two did not train on the same: the first losses are {first_losses}.")


if __name__ == "__main__":
    main(__doc__, {name: partial(race, name) for name in RACES}, turns=3)
