"""A model that reads pictures, and two pictures for it."""

import random
import shutil
from functools import partial

import pytest
from pictures import config_for, draw, save_model


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"), "qwen3_vl")


@pytest.fixture
def configure(tmp_path, model):
    shutil.copytree(model, tmp_path / "start")
    draw(tmp_path / "a.png", random.Random(0), (8, 8))
    draw(tmp_path / "b.jpg", random.Random(1), (12, 4))
    return partial(config_for, tmp_path, "qwen3_vl")
