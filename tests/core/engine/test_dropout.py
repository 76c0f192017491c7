"""Dropout's masks: where they must differ, and that the options reach them."""

import numpy as np
import pytest
import torch
from helpers import stack

from lightron_core import Engine, Mask, Places, attend
from lightron_core.testing import make_trainer, run_ranks, tiny_config

ROW = {"input_ids": np.arange(9), "targets": np.arange(1, 10), "positions": np.arange(9)}


def losses_of_one_row(world, config):
    """In each of two micro-batches."""
    trainer = make_trainer(world, config)
    step = trainer.start_step(1, [[ROW], [ROW]], training=True)
    sums = [0.0]
    for index in range(2):
        step.forward(trainer.ctx.chunks[0], index)
        sums.append(float(step.loss))
    return np.diff(sums).round(9).tolist()


def test_each_micro_batch_of_each_rank_draws_its_own_mask(tmp_path):
    config = tiny_config(tmp_path, stack("ddp"), "llama", model_config={"attention_dropout": 0.3})
    first, second = run_ranks(losses_of_one_row, 2, config)
    assert len({*first, *second}) == 4


def test_attention_keeps_its_mean_under_dropout():
    places = Places(np.arange(64), np.zeros((8, 64), dtype=np.int64))
    q = torch.zeros(8, 64, 4, 2)
    out = attend(q, q, torch.ones_like(q), Mask(places, places, dropout=0.4))
    assert float(out.mean()) == pytest.approx(1, abs=0.03) and out.std() > 0.1


def test_the_adapters_dropout_acts_in_training_alone(tmp_path):
    def figures(dropout):
        examples = [{"input_ids": list(range(12))}]
        with Engine(tiny_config(tmp_path, [{"lora": {"dropout": dropout}}], "llama")) as engine:
            engine.forward_backward(examples)
            engine.update()
            return engine.forward_backward(examples)["loss"], -engine.logprobs(examples)[0].mean()

    in_training, in_scoring = figures(0.0)
    assert in_training == pytest.approx(float(in_scoring), rel=1e-12)
    in_training, in_scoring = figures(0.5)
    assert in_training != pytest.approx(float(in_scoring), rel=1e-6)
