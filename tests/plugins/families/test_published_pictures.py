"""The published SmolVLM-256M-Instruct, against its own processor and transformers' model."""

import random
import runpy

import pytest
import torch
import transformers
from helpers import ROOT, check_stack, losses, stack, write_jsonl
from pictures import draw, their_inputs

from lightron_core import load_config, parse_config
from lightron_core.data.corpus import Corpus
from lightron_core.loading.source import resolve_model
from lightron_core.testing import train

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


def records_in(folder, sizes):
    rng, image = random.Random(0), {"type": "image"}
    names = [draw(folder / f"{n}.jpg", rng, size) for n, size in enumerate(sizes)]

    def record(parts, answer, images):
        parts = [
            {"type": "text", "text": each} if isinstance(each, str) else each for each in parts
        ]
        said = {"role": "assistant", "content": [{"type": "text", "text": answer}]}
        return {"messages": [{"role": "user", "content": parts}, said], "images": images}

    return [
        record(["What is a cod?"], "A fish of the cold seas.", []),
        record([image, "What is this?"], "It is noise.", names[:1]),
        record(
            ["Compare ", image, " with ", image, "."], "Both are noise, in all colours.", names[1:]
        ),
    ]


def config_for(folder, records, processor, plugins=""):
    return parse_config(
        {
            "output_dir": folder / "run",
            "plugins": stack(plugins),
            "model": {"name": MODEL, "processor": processor},
            "dataset": {
                "name": write_jsonl(folder / "a.jsonl", records),
                "packing": "whole",
                "shuffle": False,
            },
            "training": {
                "seq_length": 4096,
                "global_batch_size": 1,
                "total_steps": 1,
                "precision": "fp32",
            },
            "checkpoint": {"enabled": False},
        }
    )


def test_a_row_has_the_ids_of_its_processor(tmp_path, hub_model):
    processor = transformers.AutoProcessor.from_pretrained(hub_model(MODEL))
    records = records_in(tmp_path, [(640, 480), (90, 700), (300, 100)])
    config = config_for(tmp_path, records, {})
    row = Corpus(config, resolve_model(config.model)).training_row(0)
    theirs = [their_inputs(processor, tmp_path, r["messages"], r["images"]) for r in records]
    assert row["input_ids"].tolist() == [
        n for each in theirs for n in each["input_ids"][0].tolist()
    ]
    answers = (record["messages"][1]["content"][0]["text"] for record in records)
    learned = processor.decode(row["targets"][row["targets"] >= 0])
    assert learned == "".join(f" {answer}<end_of_utterance>" for answer in answers)


def their_first_loss(folder, model_folder, records, options):
    processor = transformers.AutoProcessor.from_pretrained(model_folder, **options)
    model = transformers.AutoModelForImageTextToText.from_pretrained(
        model_folder, dtype=torch.float32
    )
    found = []
    for record in records:
        inputs = their_inputs(processor, folder, record["messages"], record["images"])
        answer = processor.tokenizer(f" {record['messages'][1]['content'][0]['text']}").input_ids
        count = len(answer) + 2  # with the turn's end, and a line break that is no target
        with torch.no_grad():
            logits = model(**inputs).logits[0, -count - 1 : -2]
        found.append(logits.log_softmax(-1).gather(1, inputs["input_ids"][0, -count:-1, None]))
    return -torch.cat(found).mean().item()


@pytest.mark.slow
def test_its_first_loss_under_tp_and_pp_is_transformers(tmp_path, hub_model):
    folder = hub_model(MODEL, weights=True)
    options = {"size": {"longest_edge": 1024}}  # three tiles each, to save memory and minutes
    records = records_in(tmp_path, [(300, 100), (90, 700), (400, 150)])
    train(config := config_for(tmp_path, records, options, "tp 2, pp 2"), 4)
    assert losses(config) == pytest.approx(
        [their_first_loss(tmp_path, folder, records, options)], abs=1e-4
    )


def test_the_recipe_reads_the_pictures_that_it_draws(lightron, hub_model, monkeypatch):
    hub_model(MODEL)
    recipe = runpy.run_path(str(ROOT / "configs/pictures/corners.py"))
    monkeypatch.setitem(recipe["COUNTS"], "train", 20)
    recipe["draw"]()
    shown = lightron("prepare", path := ROOT / "configs/pictures/corners.yaml")
    assert "20 pictures" in shown and "256 by 256, 19 tokens]In which corner" in shown
    trained = [e.name for e in check_stack(load_config(path), 1).ctx.ledger if e.trainable]
    assert [name for name in trained if "tower" in name] == [
        "tower.connector.modality_projection.proj.weight"
    ]
