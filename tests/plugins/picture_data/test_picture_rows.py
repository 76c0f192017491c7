"""Pictures in rows: where those are cut, and what a run remembers of them."""

import random

import numpy as np
import pytest
from helpers import console_of, write_config, write_jsonl
from picture_records import ANSWER, TEXT, asking, rows_of, usual
from pictures import IMAGE, conversations, draw
from PIL import Image

from lightron_core import Engine, LightronError
from lightron_core.attachments import attached_to
from lightron_core.cache import cache_root
from lightron_core.data.corpus import Corpus
from lightron_core.loading.source import resolve_model
from lightron_core.testing import train


@pytest.mark.long_after_first
@pytest.mark.parametrize("seed", range(12))
def test_no_row_is_cut_through_a_picture_and_a_stream_has_the_same_rows(tmp_path, configure, seed):
    rng = random.Random(seed)
    packing = ["concat", "whole", "none"][seed % 3]
    dataset = {"packing": packing}
    dataset |= (
        {} if packing == "concat" else {"overlong": rng.choice(["truncate", "split", "drop"])}
    )
    records = conversations(tmp_path, [0, *(rng.randrange(4) for _ in range(14))], seed)
    config = configure(
        records,
        dataset=dataset,
        training={"seq_length": rng.choice([8, 9, 30] if packing == "concat" else [13, 17, 30])},
    )
    corpus = Corpus(config, resolve_model(config.model))
    rows = [corpus.training_row(n) for n in range(corpus.facts.epoch_rows)]
    for row in rows:
        covered = np.zeros(len(row["input_ids"]) + 20, bool)
        for start, picture in attached_to(row).items():
            covered[start : start + picture.length] = True
        assert np.array_equal(np.flatnonzero(covered), np.flatnonzero(row["input_ids"] == IMAGE))
        assert IMAGE not in row["targets"] and len(row["targets"]) <= config.training.seq_length
    if packing == "concat" or dataset["overlong"] == "split":
        assert sum(len(attached_to(row)) for row in rows) == sum(len(r["images"]) for r in records)
    streamed = config.changed(dataset={"streaming": True})
    assert rows_of(streamed, 2 * len(rows)) == rows_of(config, 2 * len(rows))


@pytest.mark.parametrize("dataset", [{"packing": "concat"}, {"streaming": True}, {}])
def test_a_picture_that_is_longer_than_a_row_is_refused(configure, dataset):
    config = configure([{"input_ids": [1, *[IMAGE] * 4, 2], "image": "a.png"}], dataset=dataset)
    with pytest.raises(LightronError, match=r"jsonl:1: a picture takes 4 tokens, .* is 3\. Raise"):
        rows_of(config.changed(training={"seq_length": 3}), 2)


def test_a_pair_is_cut_before_a_picture(configure):
    turns = [*asking("Hello")["messages"], asking("<image>")["messages"][0], ANSWER]
    sides = {"chosen": [ANSWER | {"content": "a"}, *turns[2:]], "rejected": [*turns[1:]]}
    record = {"prompt": turns[:1], **sides, "image": "a.png"}
    [(ids, _, pictures)] = rows_of(
        configure([record], objective="dpo", training={"seq_length": 22})
    )
    assert ids.count(IMAGE) == 4 and len(pictures) == 1


@pytest.mark.long
@pytest.mark.parametrize("streaming", [False, True])
def test_a_resume_notices_a_changed_picture_but_not_a_moved_one(tmp_path, configure, streaming):
    (first := tmp_path / "first").mkdir()
    name = write_jsonl(first / "a.jsonl", conversations(first, [1, 2, 1, 1]))
    config = configure([], dataset={"name": name, "streaming": streaming})
    train(config.changed(training={"total_steps": 1}))
    first.rename(moved := tmp_path / "moved")
    train(config := config.changed(dataset={"name": str(moved / "a.jsonl")}))
    draw(moved / "0-3-0.png", random.Random(9), Image.open(moved / "0-3-0.png").size)
    with pytest.raises(LightronError, match="A picture that has changed counts as other data"):
        train(config.changed(training={"total_steps": 5}))


def test_a_picture_that_changes_during_a_run_stops_it_at_its_line(tmp_path, configure):
    config = configure(conversations(tmp_path, [0, 0, 1, 0, 1, 0]), dataset={"num_workers": 0})
    with Engine(config) as engine:
        engine.train_step()
        draw(tmp_path / "0-4-0.png", random.Random(9))
        with pytest.raises(LightronError, match=r"jsonl:5: the picture .*0-4-0\.png has changed"):
            engine.train_step()


def test_the_cache_has_no_copy_of_a_pictures_file(tmp_path, configure, monkeypatch):
    monkeypatch.setenv("LIGHTRON_CACHE", str(tmp_path / "cache"))
    draw(tmp_path / "a.png", random.Random(0), (600, 600))
    rows_of(configure([usual()]))
    assert 0 < sum(each.stat().st_size for each in cache_root().rglob("*.bin")) < 4000


def test_prepare_shows_where_the_pictures_stand(tmp_path, configure, lightron):
    config = configure([usual(), asking("What?", image="a.png")])
    shown = lightron("prepare", write_config(config, tmp_path / "run.yaml"))
    assert "2 examples, 3 pictures" in shown
    assert (
        "<start>[a.png, 8 by 8, 4 tokens]<stop><start>[b.jpg, 12 by 4, 3 tokens]<stop>What?"
        in shown
    )
    assert "so they come first: in 1 example" in console_of(config)


def test_each_answer_of_a_pair_keeps_its_own_picture(configure):
    chosen, rejected = (asking({"image": name}, TEXT)["messages"] for name in ("a.png", "b.jpg"))
    [(_, _, pictures)] = rows_of(
        configure([{"chosen": chosen, "rejected": rejected}], objective="dpo")
    )
    assert len(set(pictures.values())) == 2
