"""The task of corners.yaml: four shapes of four colours, and a question about where one is.

python configs/pictures/corners.py draw            writes the pictures and their conversations
python configs/pictures/corners.py score MODEL     the share of unseen ones that it gets right
"""

import argparse
import json
import random
from pathlib import Path

from PIL import Image, ImageDraw

DATA = Path("runs/corners-data")
COLOURS = ["red", "green", "blue", "yellow"]
SHAPES = {"triangle": 3, "square": 4, "circle": 60}  # by their sides
CORNERS = {"top left": (0, 0), "top right": (1, 0), "bottom left": (0, 1), "bottom right": (1, 1)}
COUNTS = {"train": 600, "test": 100}


def conversation(path: Path, rng: random.Random) -> dict:
    image, shown = Image.new("RGB", (256, 256), "white"), []
    for corner, colour in zip(CORNERS, rng.sample(COLOURS, 4), strict=True):
        shape = rng.choice(list(SHAPES))
        x, y = (64 + 128 * side + rng.randint(-16, 16) for side in CORNERS[corner])
        circle = x, y, rng.randint(28, 44)
        ImageDraw.Draw(image).regular_polygon(circle, SHAPES[shape], fill=colour)
        shown.append((f"{colour} {shape}", corner))
    image.save(path)
    wanted, corner = rng.choice(shown)
    question = f"In which corner is the {wanted}? Say {', '.join(CORNERS)}."
    turns = [
        {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]},
        {"role": "assistant", "content": [{"type": "text", "text": corner}]},
    ]
    return {"messages": turns, "images": [path.name]}


def draw() -> None:
    DATA.mkdir(parents=True, exist_ok=True)
    rng = random.Random(0)
    for split, count in COUNTS.items():
        records = (conversation(DATA / f"{split}-{n}.png", rng) for n in range(count))
        (DATA / f"{split}.jsonl").write_text("".join(json.dumps(each) + "\n" for each in records))


def score(name: str) -> None:
    """In transformers alone. It takes the likeliest of the four answers, so no wording counts."""
    import torch
    from transformers import AutoModelForImageTextToText, AutoProcessor

    # An export has these sizes already. The published model is given the same.
    sizes = {"size": {"longest_edge": 256}, "max_image_size": {"longest_edge": 256}}
    small = (
        {} if Path(name).is_dir() else {"do_image_splitting": False, "image_seq_len": 16, **sizes}
    )
    processor = AutoProcessor.from_pretrained(name, **small)
    model = AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    records = list(map(json.loads, (DATA / "test.jsonl").read_text().splitlines()))
    right = 0
    for record in records:
        question, answer = record["messages"]
        prompt = processor.apply_chat_template([question], add_generation_prompt=True)
        images = [[Image.open(DATA / record["images"][0])]] * len(CORNERS)
        inputs = processor(images, [f"{prompt} {each}" for each in CORNERS], return_tensors="pt")
        with torch.no_grad():  # each answer is two tokens
            logits = model(**inputs, logits_to_keep=3).logits[:, :-1]
        totals = logits.log_softmax(-1).gather(2, inputs.input_ids[:, -2:, None]).sum((1, 2))
        right += list(CORNERS)[totals.argmax()] == answer["content"][0]["text"]
    print(f"{name}: {right} of {len(records)} are right. Chance would give a quarter.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    actions = parser.add_subparsers(dest="action", required=True)
    actions.add_parser("draw")
    actions.add_parser("score").add_argument("model")
    arguments = parser.parse_args()
    draw() if arguments.action == "draw" else score(arguments.model)
