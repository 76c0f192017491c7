import pytest
import torch
from helpers import losses, stack, stored

from lightron_core.testing import assert_equal_to_one_process, tiny_config, train
from lightron_plugins.optimizers.adamw_bf16 import round_at_random


def config_for(folder, text="", optimizer="adamw-bf16", **training):
    training = {"precision": "fp32", **training}
    return tiny_config(folder, stack(text), "llama", optimizer=optimizer, training=training)


def test_a_moment_follows_changes_that_the_nearest_bf16_would_lose():
    start = torch.linspace(1, 2, 500).bfloat16()
    moment = start
    for count in range(1, 1001):
        salt = torch.tensor(count * 0x9E3779B1 % 2**31, dtype=torch.int32)
        moment = round_at_random(moment.float() * 0.999, salt)
    assert torch.equal((start.float() * 0.999).bfloat16(), start)
    assert float((moment.float() / start).mean()) == pytest.approx(0.999**1000, rel=0.02)


def test_it_rounds_to_a_neighbour_and_keeps_what_is_exact():
    x = torch.randn(10_000, generator=torch.Generator().manual_seed(0))
    salt = torch.tensor(5, dtype=torch.int32)
    rounded = round_at_random(x, salt)
    assert ((rounded - x).abs() < x.abs() * 2**-7).all() and not torch.equal(rounded, x.bfloat16())
    assert torch.equal(round_at_random(rounded.float(), salt), rounded)


def test_it_stays_near_adamw_in_half_the_state_and_resumes_exactly(tmp_path):
    train(exact := config_for(tmp_path / "exact", "", "adamw"))
    train(unbroken := config_for(tmp_path / "unbroken", "tp 2"))
    for steps in (2, 4):
        train(resumed := config_for(tmp_path / "resumed", "tp 2", total_steps=steps))
    assert losses(exact) != losses(unbroken) == pytest.approx(losses(exact), rel=1e-3)
    found, expected = stored(resumed.output_dir), stored(unbroken.output_dir)
    assert all(torch.equal(found[key], expected[key]) for key in expected)
    assert {x.dtype for key, x in found.items() if "optimizer/" in key} == {torch.bfloat16}


@pytest.mark.slow
def test_verify_says_that_it_is_inexact_and_proves_the_stack_in_fp64(tmp_path):
    verdict = assert_equal_to_one_process(config_for(tmp_path, "fsdp2 2"))
    assert "adamw-bf16 is inexact" in str(verdict)
