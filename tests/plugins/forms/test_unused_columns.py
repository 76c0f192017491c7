import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest
from helpers import write_jsonl
from rows import corpus_of

from lightron_core import LightronError

PNG = b"\x89PNG\r\n"


def written(folder, kind, records):
    path = folder / f"data.{kind}"
    if kind == "jsonl":
        return write_jsonl(path, records)
    write = pyarrow.parquet.write_table if kind == "parquet" else pyarrow.feather.write_feather
    write(pyarrow.Table.from_pylist(records), path)
    return str(path)


@pytest.mark.parametrize("kind", ["jsonl", "parquet", "arrow"])
def test_text_and_weights_are_named_once_and_bookkeeping_is_not(tmp_path, kind):
    others = {"context": "The sea.", "weight": 0.5, "id": "a1", "score": 3, "images": None}
    name = written(tmp_path, kind, [{"text": "Cod.", **others}] * 3)
    warnings = sorted(corpus_of(name=name).facts.warnings)
    assert [each.partition(", first")[0] for each in warnings] == [
        f"the column `{column}` is not used: in 3 examples" for column in ("context", "weight")
    ]
    assert not corpus_of(name=name, ignored_columns=["Context", "weight"]).facts.warnings


@pytest.mark.parametrize(
    ("kind", "column", "value"),
    [
        ("jsonl", "images", ["cod.jpg"]),
        ("jsonl", "image_path", "cod.jpg"),
        ("parquet", "image", {"bytes": PNG, "path": "a"}),
        ("parquet", "scan", {"bytes": PNG, "path": "a"}),
    ],
)
@pytest.mark.parametrize("streaming", [False, True])
def test_a_record_with_a_picture_is_refused(tmp_path, kind, column, value, streaming):
    name = written(
        tmp_path, kind, [{"text": "Cod.", column: None}, {"text": "Eel.", column: value}]
    )
    with pytest.raises(LightronError, match=f"2: `{column}` holds a picture"):
        corpus_of(name=name, streaming=streaming)
    assert corpus_of(name=name, streaming=streaming, ignored_columns=[column]).facts.is_text


def test_a_link_beside_an_article_is_only_named_and_no_picture_is_none(tmp_path):
    others = {"image_url": "cod.jpg", "video": "no", "image": {"bytes": None, "path": None}}
    warnings = corpus_of(
        name=written(tmp_path, "jsonl", [{"text": "Cod.", **others}])
    ).facts.warnings
    assert "`image_url` is not used" in warnings[0]
    with pytest.raises(LightronError, match="`image_url` holds a picture"):
        corpus_of(name=written(tmp_path, "jsonl", [{"text": "<image>Cod.", **others}]))
