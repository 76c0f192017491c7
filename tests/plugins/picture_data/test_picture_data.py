"""Pictures as people's records and files have them."""

import base64
import http.server
import json
import random
import tarfile
import threading
from functools import partial

import numpy as np
import pytest
from helpers import write_jsonl
from picture_records import ANSWER, TEXT, asking, rows_of, usual, write_tar
from pictures import IMAGE, config_for
from PIL import Image
from transformers.image_utils import load_image

from lightron_core import Engine, LightronError
from lightron_core.data.corpus import Corpus
from lightron_core.loading.source import resolve_model
from lightron_plugins.families.pictures.pixels import checked_size, decoded


def data_url(path):
    return f"data:image/png;base64,{base64.b64encode(path.read_bytes()).decode()}"


def test_every_form_of_record_gives_the_same_row(tmp_path, configure):
    a, b, marked = tmp_path / "a.png", tmp_path / "b.jpg", "<image><image>What?"
    names = {"images": ["a.png", "b.jpg"]}
    turns = [{"from": "human", "value": marked}, {"from": "gpt", "value": "A cod."}]
    urls = [{"type": "image_url", "image_url": {"url": data_url(each)}} for each in (a, b)]
    source = {"type": "base64", "data": data_url(b).partition(",")[2]}
    forms = [
        asking(marked, **names),
        asking("What?", **names),
        asking("<start><image><stop><image>What?", **names),
        asking(*urls, TEXT),
        asking(*urls, TEXT, **names),
        asking(marked, images=[data_url(each).partition(",")[2] for each in (a, b)]),
        asking({"image": f"file://{a}"}, {"type": "image", "source": source}, TEXT),
        asking({"type": "image", "path": "a.png"}, {"type": "image"}, TEXT, image="b.jpg"),
        asking(*({"type": "image", "index": n} for n in (1, 0)), TEXT, images=["b.jpg", str(a)]),
        {"conversations": turns, "image": ["a.png", "b.jpg"], "id": "7"},
        {"prompt": usual()["messages"][:1], "completion": [ANSWER], "Images": ["a.png", "b.jpg"]},
        {"instruction": marked, "output": "A cod.", **names},
    ]
    [expected] = rows_of(configure([usual()]))
    assert rows_of(configure(forms), len(forms)) == [expected] * len(forms)
    ids, targets, pictures = expected
    assert [ids[start - 1 : start + 1] for start in pictures] == [[257, IMAGE]] * 2
    assert bytes(each for each in targets if 0 <= each < 256) == b"A cod."


@pytest.mark.long_after_first
@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("kind", ["parquet", "saved", "tar", "tar.gz", "csv", "folder", "renamed"])
def test_every_kind_of_file_gives_the_same_row(tmp_path, configure, kind, streaming):
    import datasets

    [expected] = rows_of(configure([usual()]))
    record, changes = asking("<image><image>What?"), {}
    contents = [(tmp_path / name).read_bytes() for name in ("a.png", "b.jpg")]
    (elsewhere := tmp_path / "elsewhere").mkdir()
    name = elsewhere / f"data.{kind}"
    if kind in ("parquet", "saved", "renamed"):
        column = "photos" if kind == "renamed" else "images"
        table = datasets.Dataset.from_list([record | {column: [{"bytes": c} for c in contents]}])
        table = table.cast_column(column, datasets.List(datasets.Image()))
        name = name if kind == "saved" else name.with_suffix(".parquet")
        table.save_to_disk(name) if kind == "saved" else table.to_parquet(name)
        changes = {"columns": {"images": "photos"}} if kind == "renamed" else {}
    elif kind.startswith("tar"):
        files = {"x/1.10.jpg": contents[1], "x/1.9.png": contents[0], "x/._1.json": b"\0"}
        write_tar(name, files | {"x/1.json": json.dumps(record).encode()})
    elif kind == "csv":
        name.write_text(
            'prompt,completion,images\n<image><image>What?,A cod.,"[""../a.png"", ""../b.jpg""]"'
        )
    else:
        name, changes = (
            write_jsonl(elsewhere / "a.jsonl", [usual()]),
            {"image_folder": str(tmp_path)},
        )
    config = configure([], dataset={"name": str(name), "streaming": streaming, **changes})
    assert rows_of(config) == [expected]


def test_a_caption_follows_its_picture(tmp_path, configure):
    files = {"1.png": (tmp_path / "a.png").read_bytes(), "1.txt": b"Cod", "2.txt": b"No"}
    config = configure(
        [], dataset={"name": write_tar(tmp_path / "a.tar", files), "streaming": True}
    )
    (ids, targets, pictures), (text, _, none) = rows_of(config, 2)
    assert ids == [257, *[IMAGE] * 4, 259, *b"Cod", 256] and list(pictures) == [0]
    assert targets == [-100] * 5 + [*b"Cod", 256, -100] and (text, none) == ([*b"No", 256], {})


@pytest.mark.parametrize(
    ("name", "mode", "orientation"),
    [
        *((f"a.{suffix}", "RGB", n) for suffix in ("jpg", "png", "webp", "tiff") for n in (3, 6)),
        *(("a.png", mode, None) for mode in ("P", "RGBA", "LA", "L", "1", "I;16")),
        *(("a.jpg", mode, 8) for mode in ("CMYK", "L")),
        ("a.gif", "P", None),
        ("a.bmp", "RGB", None),
    ],
)
def test_a_file_gives_what_transformers_loader_gives(tmp_path, model, name, mode, orientation):
    noise = Image.frombytes("RGBA", (40, 24), random.Random(0).randbytes(4 * 40 * 24))
    how = {"transparency": 3} if mode == "P" else {}
    if orientation:
        (how := {"exif": Image.Exif()})["exif"][0x0112] = orientation
    noise.convert("L" if mode == "I;16" else "RGBA").convert(mode).save(tmp_path / name, **how)
    content, expected = (tmp_path / name).read_bytes(), load_image(str(tmp_path / name))
    processor = resolve_model(config_for(tmp_path, "qwen3_vl", []).model).processor
    assert checked_size(content) == expected.size
    assert np.array_equal(decoded(processor.describe(content, "here")), expected)


def test_a_program_may_pass_paths_bytes_and_images(tmp_path, configure):
    path = tmp_path / "a.png"
    given = [
        str(path),
        path,
        path.read_bytes(),
        Image.open(path),
        {"bytes": None, "path": str(path)},
    ]
    with Engine(configure([], dataset={"name": None})) as engine:
        found = engine.logprobs([asking("<image>What?", image=each) for each in given])
        [other] = engine.logprobs([asking("<image>What?", image=tmp_path / "b.jpg")])
        engine.logprobs([asking("What does <image> mean?")])
    assert all(each.allclose(found[0], rtol=0, atol=1e-12) for each in found)
    assert not other.allclose(found[0])


def test_a_url_is_fetched_once_if_that_is_allowed(tmp_path, configure):
    requests = []

    class Files(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            requests.append(self.path)

    with http.server.HTTPServer(("127.0.0.1", 0), partial(Files, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        root = f"http://127.0.0.1:{server.server_port}"
        records = [usual() | {"images": [f"{root}/a.png?size=8", f"{root}/b.jpg"]}]
        with pytest.raises(LightronError, match="is not fetched"):
            rows_of(configure(records))
        assert not requests
        with pytest.raises(LightronError, match=r"jsonl:1: .*c\.png cannot be fetched: .*404"):
            rows_of(configure([asking("?", image=f"{root}/c.png")], dataset={"fetch_images": True}))
        config = configure(records, dataset={"fetch_images": True})
        fetched = rows_of(config)
        server.shutdown()
    assert rows_of(config) == fetched == rows_of(configure([usual()]))


def test_a_shards_json_may_name_its_pictures_and_a_cut_shard_is_an_error(tmp_path, configure):
    [expected] = rows_of(configure([usual()]))
    a, b = ((tmp_path / name).read_bytes() for name in ("a.png", "b.jpg"))
    records = [
        usual() | {"images": ["1.before.png", "after.jpg"]},
        asking({"image": "2.before.png"}, {"type": "image", "path": "x/2.after.jpg"}, TEXT),
    ]
    files = {}
    for key, record in enumerate(records, 1):
        files |= {f"x/{key}.after.jpg": b, f"x/{key}.before.png": a}
        files[f"x/{key}.json"] = json.dumps(record).encode()
    (folder := tmp_path / "shards").mkdir()
    write_tar(shard := folder / "0.tar", files)
    (folder / "0.parquet").touch()  # as img2dataset has its table of URLs
    config = configure([], dataset={"name": str(folder)})
    assert rows_of(config, 2) == [expected] * 2
    with tarfile.open(shard) as archive:
        fourth = archive.getmembers()[3].offset
    shard.write_bytes(shard.read_bytes()[: fourth + 100])
    with pytest.raises(LightronError, match=r"0\.tar, sample x/1: .*truncated"):
        rows_of(config)


def test_what_only_looks_like_a_picture_builds_no_tower(configure):
    listing = {"role": "tool", "content": [{"type": "image", "name": "a.png", "size": 3}]}
    records = [
        {"messages": [listing, ANSWER], "meta": {"type": "image"}},
        {"text": "An <image> tag.", "audio": "a.wav"},
    ]
    config = configure(records, training={"seq_length": 99})
    Corpus(config, source := resolve_model(config.model))
    assert source.has_tower is False


def test_a_size_may_have_only_the_key_that_changes(configure):
    [(ids, _, _)] = rows_of(
        configure([usual()], model={"processor": {"size": {"longest_edge": 16}}})
    )
    assert ids.count(IMAGE) == 2
