"""Bad pictures, records and processors get an error that names the place."""

import os
import random
import sys

import pytest
from picture_records import TEXT, asking, rows_of, usual
from pictures import IMAGE, draw
from PIL import Image

from lightron_core import LightronError


def _bad_files(folder):
    draw(folder / "whole.jpg", random.Random(0), (64, 64))
    draw(folder / "whole.png", random.Random(0), (64, 64))
    for suffix in ("jpg", "png"):
        (folder / f"cut.{suffix}").write_bytes((folder / f"whole.{suffix}").read_bytes()[:-900])
    (folder / "page.png").write_text("<html>")
    Image.new("RGB", (1000, 2)).save(folder / "thin.png")
    (exif := Image.Exif()).update({0x0112: 6, 0x010F: "abc"})
    Image.new("RGB", (8, 8)).save(turned := folder / "turned.jpg", exif=exif)
    turned.write_bytes(turned.read_bytes().replace(b"\x01\x0f\x00\x02", b"\x01\x1a\x00\x02"))
    os.mkfifo(folder / "pipe.png")


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (asking("<image>", image="gone.png"), r"the picture .*gone\.png is missing"),
        (asking("<image>", image="pipe.png"), r"pipe\.png is missing"),
        (asking("<image>", image="cut.jpg"), r"cut\.jpg is truncated"),
        (asking("<image>", image="cut.png"), r"cut\.png is truncated"),
        (asking("<image>", image="page.png"), r"page\.png is none of JPEG"),
        (asking("<image>", image="thin.png"), "of 1000 by 2 does not suit the model"),
        (asking("<image>", image="data:image/png;base64,a"), "not valid base64"),
        (asking("<image>", image="http://127.0.0.1:9/a.png"), "is not fetched.*fetch_images"),
        (asking("<image>", images=[{"name": "a.png"}]), "must be a path"),
        (asking("<image><image>", image="a.png"), "2 placeholders for images, and 1 picture"),
        (asking("<image>"), "1 placeholder for images, and 0 pictures"),
        (asking({"type": "image"}, images=[]), "1 placeholder for images, and 0 pictures"),
        (asking(TEXT, image="a.png"), "0 placeholders for images, and 1 picture"),
        (
            {"input_ids": [1, IMAGE, 2], "image": "a.png"},
            "1 placeholder .* makes 4 of its 1 picture",
        ),
        (asking({"type": "video", "video": "a.mp4"}), "is video, which Lightron does not"),
        (asking({"type": "input_audio", "input_audio": {}}), "is audio, which Lightron does not"),
        (asking(*[{"type": "image", "index": 0}] * 2, images=["a.png"] * 2), r"indexes \[0, 0\]"),
        (
            {"messages": [{"role": "tool", "content": [{"type": "video", "video": "a"}]}]},
            "is video",
        ),
        (asking("<image>", image="turned.jpg"), r"turned\.jpg is truncated or damaged"),
        (asking("<video>", videos=["a.mp4"]), "`videos` holds video, which"),
        (asking("<audio>", audios=["a.wav"]), "`audios` holds audio, which"),
        (asking("<image>", image_path="a.png"), r"dataset\.columns: \{images: image_path\}"),
        (asking({"image": "a.png", "max_pixels": 9}), "`max_pixels`. Sizes are set in model.proc"),
    ],
)
def test_a_bad_record_names_its_file_and_line(tmp_path, configure, record, cause):
    _bad_files(tmp_path)
    with pytest.raises(LightronError, match=rf"data\.jsonl:2: .*{cause}"):
        rows_of(configure([usual(), record]))


@pytest.mark.parametrize("side", [40, 100])  # Pillow itself only warns of the first
def test_pillows_limit_holds(tmp_path, configure, monkeypatch, recwarn, side):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    Image.new("RGB", (side, side)).save(tmp_path / "a.png")
    with pytest.raises(LightronError, match=r"jsonl:1: .*a\.png is past the limit of 1,000 pixels"):
        rows_of(configure([usual()]))
    assert not [each for each in recwarn if each.category is Image.DecompressionBombWarning]


def test_without_pillow_one_line_says_what_to_install(configure, monkeypatch):
    config = configure([usual()])
    monkeypatch.setitem(sys.modules, "PIL", None)
    monkeypatch.setattr("lightron_plugins.families.pictures.processor.find_spec", lambda _: None)
    with pytest.raises(LightronError, match=r"^pictures need Pillow: pip install .*\[pictures\]'$"):
        rows_of(config)


def test_a_picture_that_no_tower_would_see_is_refused(configure, monkeypatch):
    with pytest.raises(LightronError, match=r"jsonl:1: `images` holds .* `model\.tower: true`"):
        rows_of(configure([usual()], model={"tower": False}))
    monkeypatch.setattr("lightron_core.data.survey._RECORDS", 2)
    late = [asking("a"), asking("b"), asking({"type": "image", "image": "a.png"})]
    with pytest.raises(
        LightronError, match=r"jsonl:3: a message has an image.*`model\.tower: true`"
    ):
        rows_of(configure(late))
    assert rows_of(configure(late, model={"tower": True}), 3)[2][2]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (
            {"patch_size": 4},
            r"model\.processor\.patch_size: found 4, but the model's tower takes 2",
        ),
        ({"size": {"height": 3}}, r"^model\.processor: "),
    ],
)
def test_a_processor_that_cannot_work_is_refused(configure, options, cause):
    with pytest.raises(LightronError, match=cause):
        rows_of(configure([usual()], model={"processor": options}))
