"""`dataset.streaming`. Shards and windows are made tiny, so that small data has many."""

import gzip
import json
import random
from collections import Counter

import datasets
import pyarrow
import pyarrow.parquet
import pytest
from helpers import write_jsonl
from rows import epoch, first_rows, numbered_documents, targets_in, wide_corpus

from lightron_core import LightronError
from lightron_core.data.inputs import Input
from lightron_core.data.stream import lane, source
from lightron_plugins.sources import blocks


@pytest.fixture(autouse=True)
def tiny_shards(monkeypatch):
    monkeypatch.setattr(blocks, "_BLOCK", 700)
    monkeypatch.setattr(lane, "_WINDOW_RECORDS", 5)
    monkeypatch.setattr(source, "_BYTES_A_LANE", 2000)


def documents(seed=0, count=300):
    rng = random.Random(seed)
    return numbered_documents(rng.choice([1, 2, rng.randint(1, 40)]) for _ in range(count))


def write_shards(folder, records):
    """The records in order, in files of every kind that is cut in another way."""
    parts = [records[len(records) * n // 5 : len(records) * (n + 1) // 5] for n in range(5)]
    lines = ["".join(json.dumps(record) + "\r\n\r\n" for record in part) for part in parts]
    (folder / "a.jsonl").write_text(lines[0].rstrip(), encoding="utf-8-sig")
    (folder / "b.jsonl.gz").write_bytes(gzip.compress(lines[1].encode()))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(parts[2]), folder / "c.parquet", 7)
    (folder / "d.json").write_text(json.dumps(parts[3], indent=1))
    (folder / "e.jsonl").write_text(lines[4], encoding="utf-16")
    return str(folder)


@pytest.mark.parametrize("seed", range(24))
def test_in_file_order_it_gives_the_rows_of_prepared_data(tmp_path, seed):
    rng = random.Random(seed)
    records = [
        r | {"labels": [rng.choice([-100, n]) for n in r["input_ids"]]} for r in documents(seed, 60)
    ]
    packing = rng.choice(["concat", "whole", "none"])
    options = {
        "name": write_shards(tmp_path, records),
        "packing": packing,
        "seq_length": rng.choice([1, 2, 7, 39, 40, 5000]),
        "overlong": "truncate"
        if packing == "concat"
        else rng.choice(["truncate", "split", "drop"]),
        "cross_document": packing != "none" and rng.random() < 0.3,
    }
    expected = epoch(wide_corpus(**options)) * 2
    assert first_rows(wide_corpus(streaming=True, **options), len(expected)) == expected


@pytest.mark.parametrize("packing", ["concat", "whole"])
def test_a_long_text_stays_one_document(tmp_path, packing):
    (tmp_path / "a.txt").write_text("".join(f"line {n}\n" for n in range(12_000)))
    (tmp_path / "b.txt").write_text("short")
    overlong = {"overlong": "split"} if packing == "whole" else {}
    options = {"name": str(tmp_path), "packing": packing, "text_unit": "file", **overlong}
    expected = epoch(wide_corpus(**options))
    assert first_rows(wide_corpus(streaming=True, **options), len(expected)) == expected


def shuffled_stream(name, **options):
    return wide_corpus(
        name=name, streaming=True, shuffle=True, **{"lanes": 4, "seq_length": 40} | options
    )


def test_the_lanes_share_out_each_epoch_in_a_new_order(tmp_path):
    records = documents()
    corpus = shuffled_stream(write_shards(tmp_path, records))
    assert "in 4 lanes" in corpus.facts.summary[0]
    [stream], by_epoch = corpus._streams.values(), {}
    for turn in range(1600):
        first = int(stream.row(turn)["input_ids"][0])
        window = stream.cursors()[turn % 4].window
        by_epoch.setdefault(turn % 4, []).append((window[0], first))
    firsts = [record["input_ids"][0] for record in records]
    # A lane's cursor moves to the next epoch with its last row of this one.
    epochs = [
        [
            first
            for rows in by_epoch.values()
            for (_, first), (before, _) in zip(rows, [(0, 0), *rows], strict=False)
            if before == n
        ]
        for n in (0, 1)
    ]
    assert sorted(epochs[0]) == sorted(epochs[1]) == firsts != epochs[0] != epochs[1]


def test_a_small_source_has_one_lane_and_exact_epochs(tmp_path):
    records = numbered_documents([5] * 40)
    rows = first_rows(shuffled_stream(write_jsonl(tmp_path / "a.jsonl", records)), 80)
    assert (
        Counter(targets_in(rows[:40])) == Counter(targets_in(rows[40:])) and rows[:40] != rows[40:]
    )
    assert len(set(targets_in(rows[:40]))) == 160


def count_records(monkeypatch):
    counts, encode = [], Input.encode
    monkeypatch.setattr(Input, "encode", lambda self, r: counts.append(len(r)) or encode(self, r))
    return counts


@pytest.mark.parametrize("packing", ["concat", "whole"])
@pytest.mark.parametrize("done", [1, 37, 90, 333])
def test_cursors_resume_it_without_reading_from_the_start(tmp_path, monkeypatch, packing, done):
    name = write_shards(tmp_path, documents())
    expected = first_rows(shuffled_stream(name, packing=packing), done + 8)
    first_rows(stopped := shuffled_stream(name, packing=packing), done)
    resumed, counts = shuffled_stream(name, packing=packing), count_records(monkeypatch)
    resumed.restore(json.loads(json.dumps(stopped.cursors())))
    found = [resumed.training_row(place)["targets"].tolist() for place in range(done, done + 8)]
    assert found == [row["targets"] for row in expected[done:]] and sum(counts) < 90


def test_a_rank_reads_little_more_than_its_own_share(tmp_path, monkeypatch):
    name = write_jsonl(tmp_path / "a.jsonl", numbered_documents([4] * 7000))
    counts, read = count_records(monkeypatch), {}
    for ranks in (1, 8):
        corpus = shuffled_stream(name, lanes=32)
        counts.clear()
        for step in range(30):
            for place in corpus.by_lane(range(step * 72, (step + 1) * 72))[: 72 // ranks]:
                corpus.training_row(place)
        read[ranks] = sum(counts)
    assert read[8] < 1.4 * read[1] / 8


def test_data_that_changed_under_a_cursor_is_refused(tmp_path):
    records = numbered_documents([5] * 200, first=1000)
    options = {"name": write_jsonl(tmp_path / "a.jsonl", records), "streaming": True}
    first_rows(stopped := wide_corpus(**options), 101)
    records[101]["input_ids"].reverse()
    write_jsonl(tmp_path / "a.jsonl", records)
    (resumed := wide_corpus(**options)).restore(stopped.cursors())
    with pytest.raises(LightronError, match="has changed since the checkpoint"):
        resumed.training_row(101)


def test_a_bad_record_is_named_when_its_turn_comes(tmp_path):
    lines = [json.dumps({"text": f"number {n:03}"}) + "\n" for n in range(100)]
    (path := tmp_path / "a.jsonl").write_text("".join([*lines[:70], "{oops}\n", *lines[70:]]))
    corpus = wide_corpus(name=str(path), streaming=True)
    with pytest.raises(LightronError, match=r"a.jsonl \(after byte 1,403\):10: this is not valid"):
        first_rows(corpus, 100)


def test_a_hub_data_set_is_read_by_its_shards_and_a_failure_is_retried(monkeypatch):
    failures = [ConnectionError("reset")] * 2

    def generate(parts):
        for part in parts:
            for record in numbered_documents([3] * 20, first=60 * part):
                if record["input_ids"][0] == 99 and failures:
                    raise failures.pop()
                yield record

    def load(name, subset, split, revision, streaming):
        assert (name, split, revision, streaming) == ("some/data", "train", "a" * 40, True)
        return datasets.IterableDataset.from_generator(generate, gen_kwargs={"parts": [0, 1, 2]})

    monkeypatch.setattr(datasets, "load_dataset", load)
    corpus = wide_corpus(name="some/data", revision="a" * 40, streaming=True)
    assert [row["input_ids"][0] for row in first_rows(corpus, 60)] == list(range(0, 180, 3))
    assert not failures and "3 shards" in corpus.facts.summary[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"evaluation": {"holdout": 0.1}}, "a stream has no `eval.holdout`"),
        ({"max_samples": 3}, "leave out `streaming`"),
        ({"lanes": 3}, "`lanes` needs"),
        ({"seq_length": 2, "overlong": "error"}, "a.jsonl:1: this example is too long"),
        ({"seq_length": 2, "overlong": "drop"}, "no example that fits a row"),
    ],
)
def test_what_a_stream_cannot_do_is_refused(tmp_path, options, message):
    name = write_jsonl(tmp_path / "a.jsonl", numbered_documents([9]))
    with pytest.raises(LightronError, match=message):
        first_rows(wide_corpus(name=name, streaming=True, **options), 1)
