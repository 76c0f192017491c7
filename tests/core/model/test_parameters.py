import pytest
import torch

from lightron_core import Engine
from lightron_core.boxes import Box
from lightron_core.parameters import Init, initialise
from lightron_core.testing import tiny_config

SHAPE = (3, 300, 500)


def values(box, seed=1, init=Init(scale=0.5)):  # noqa: B008
    initialise(target := torch.empty(box.sizes), box, SHAPE, init, seed)
    return target


@pytest.mark.parametrize(
    "box",
    [Box((1, 7, 0), (2, 290, 500)), Box((0, 0, 3), (3, 300, 11)), Box((2, 0, 0), (0, 300, 500))],
)
def test_a_box_has_the_values_of_the_whole(box):
    assert torch.equal(values(box), values(Box.whole(SHAPE))[box.slices])


def test_values_are_normal_and_unrelated():
    first, second = (values(Box.whole(SHAPE), seed).flatten() for seed in (1, 10**15))
    assert (first.mean(), first.std()) == (
        pytest.approx(0, abs=0.005),
        pytest.approx(0.5, rel=0.01),
    )
    assert (first.abs() < 0.5).float().mean() == pytest.approx(0.683, abs=0.005)
    for other in (second, first.roll(1), first.roll(500)):
        assert torch.corrcoef(torch.stack([first, other]))[0, 1].abs() < 0.01


def test_parameters_of_one_shape_start_with_different_values(tmp_path):
    with Engine(tiny_config(tmp_path, [], "llama")) as engine:
        matrices = [each for name, each in engine.weights() if "_proj" in name]
    assert len({float(each[0, 0]) for each in matrices}) == len(matrices) == 21


@pytest.mark.parametrize("padding", [0, 5])
def test_looking_up_the_padding_token_gives_its_row_no_gradient(tmp_path, padding):
    model = {"pad_token_id": padding, "tie_word_embeddings": False}
    with Engine(tiny_config(tmp_path, [], "llama", model_config=model)) as engine:
        engine.forward_backward([{"input_ids": [0, 5, 7, 1]}])
        gradient = engine.trainer.ctx.ledger["model.embed_tokens.weight"].tensor.grad
    assert set(gradient.any(1).nonzero().flatten().tolist()) == {0, 5, 7} - {padding}
