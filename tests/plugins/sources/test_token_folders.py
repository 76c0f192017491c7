"""Token files among the other files that their makers leave beside them."""

import gzip

import numpy as np
import pytest
from rows import first_rows, wide_corpus

from lightron_core import LightronError

IDS = [5, 6, 7, 2]


def ids_in(folder, **options):
    corpus = wide_corpus(name=str(folder), **options)
    rows = first_rows(corpus, 2)
    assert rows[0] == rows[1], "it has one example"
    return rows[0]["input_ids"], " ".join(corpus.facts.warnings)


@pytest.mark.parametrize(
    ("name", "content", "is_named"),
    [
        ("part-0.csv.gz", gzip.compress(b"0,4,first,boats.json.gz,1\n", mtime=0), False),
        ("metadata.json", b'{"tokens": 4}', False),
        ("input.txt", b"The text that they were made of.", True),
        ("part-0_offsets.npy", np.array([0, 4], "<u4").tobytes(), True),
    ],
)
def test_other_files_are_not_learned(tmp_path, name, content, is_named):
    np.array(IDS, "<u4").tofile(tmp_path / "part-0.npy")
    (tmp_path / name).write_bytes(content)
    ids, warnings = ids_in(tmp_path, token_dtype="uint32")
    assert ids == IDS and (name in warnings) == is_named


def test_files_with_a_header_need_no_key_to_be_told_from_their_notes(tmp_path):
    np.save(tmp_path / "shard.npy", np.array(IDS))
    (tmp_path / "tokenizer_config.json").write_text("{}")
    assert ids_in(tmp_path) == (IDS, "")


def test_text_that_is_read_instead_of_token_files_says_so(tmp_path):
    np.array(IDS, "<u2").tofile(tmp_path / "train.bin")
    (tmp_path / "input.txt").write_text("Cod.")
    assert "such as train.bin" in ids_in(tmp_path)[1]


@pytest.mark.parametrize("pattern", ["", "*.npy"])
def test_a_mask_is_refused(tmp_path, pattern):
    np.array(IDS, "<u4").tofile(tmp_path / "token_ids_part_0000.npy")
    np.array([0, 0, 1, 1], "?").tofile(tmp_path / "labels_mask_part_0000.npy")
    with pytest.raises(LightronError, match=r"labels_mask_part_0000\.npy seems to be a mask"):
        ids_in(tmp_path / pattern, token_dtype="uint32")
    assert ids_in(tmp_path / "token_ids*", token_dtype="uint32")[0] == IDS


def test_a_shard_that_is_shorter_than_its_header_says_is_refused(tmp_path):
    header = np.array([20240520, 1, 1000, *[0] * 253], "<i4")
    (tmp_path / "a.bin").write_bytes(header.tobytes() + np.array(IDS, "<u2").tobytes())
    with pytest.raises(
        LightronError, match=r"a\.bin: its header counts 1,000 tokens, and it has 4"
    ):
        ids_in(tmp_path)


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("separator", [2, 9])
def test_a_separator_that_never_occurs_is_named(tmp_path, streaming, separator):
    np.array(IDS, "<u2").tofile(tmp_path / "a.bin")
    how = {"token_dtype": "uint16", "separator_id": separator, "streaming": streaming}
    assert ("never occurs" in ids_in(tmp_path, **how)[1]) == (separator == 9)
