"""What the core offers to the authors of plugins."""

import pytest
import torch
from helpers import ROOT, check_stack, console_of, metrics, stack, stored

from lightron_core import Box, LightronError, export
from lightron_core.testing import assert_equal_to_one_process, tiny_config, train

V_SHAPED = {"size": 2, "schedule": "own_schedules:v_shaped", "placement": [0, 1, 1, 0]}


def test_a_plugin_hears_of_rates_evaluations_and_saves_and_may_stop_the_run(tmp_path):
    sections = {"eval": {"holdout": 0.1, "interval": 1}, "training": {"max_grad_norm": 0.5}}
    config = tiny_config(tmp_path, stack("ddp 2, planted:EarlyStop"), **sections)
    assert "Stopped at step 2: it is good enough" in console_of(config, 2)
    first, _ = metrics(config)
    assert (first["rate"], first["highest"]) == (first["lr"], [1, 0])
    assert first["clip"] == pytest.approx(0.5 / first["grad_norm"], rel=1e-5)
    assert stored(config.output_dir)["ranks/1/saved"].tolist() == [2]


@pytest.mark.parametrize("rest", ["", "fsdp2 2"])
def test_a_schedule_may_place_its_stages(tmp_path, rest):
    assert_equal_to_one_process(tiny_config(tmp_path, [{"pp": V_SHAPED}, *stack(rest)]))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"placement": [0, 0]}, "must name each rank from 0 to 1"),
        ({"placement": [0, 1, 0, 1]}, "rank 0 lacks F"),
        ({"schedule": "1f1b"}, "is for your own schedule"),
    ],
)
def test_a_wrong_placement_is_refused(tmp_path, change, cause):
    with pytest.raises(LightronError, match=cause):
        check_stack(tiny_config(tmp_path, [{"pp": V_SHAPED | change}]), 2)


def test_a_replaced_module_takes_over_its_entry(tmp_path):
    trainer = check_stack(tiny_config(tmp_path, ["planted:Doubling"]), 1)
    assert trainer.ctx.ledger["model.norm.weight"].homes == [(trainer.model.model.norm, "weight")]


def test_a_cut_buffer_stays_a_buffer(tmp_path):
    ctx = check_stack(tiny_config(tmp_path, ["ddp"], model={"router_bias_rate": 0.1}), 2).ctx
    (entry := ctx.ledger["model.layers.0.mlp.score_bias"]).cut(0, range(2), ctx.mesh.axes.values())
    assert entry.parameter.shape == (2,) and not isinstance(entry.parameter, torch.nn.Parameter)


def test_a_box_is_not_narrowed_past_its_end_in_silence():
    with pytest.warns(RuntimeWarning, match="passes the end of a dimension of 4"):
        Box.whole((4,)).narrow(0, range(2, 6))
    with pytest.raises(ValueError, match="must rise by 1"):
        Box.whole((4,)).narrow(0, range(0, 4, 2))


def test_ep_keeps_an_earlier_plugins_dispatch(tmp_path):
    config = tiny_config(tmp_path, stack("planted:HalvedExperts, ep 2, ddp 2"))
    assert_equal_to_one_process(config)


def test_set_up_stops_where_a_token_mixer_is_left_unhandled(tmp_path):
    with pytest.raises(
        LightronError, match=r"model\.layers\.0\.self_attn \(Attention\) mixes tokens"
    ):
        check_stack(tiny_config(tmp_path, ["planted:BlindSequenceSplit"]), 2)


def test_a_file_plugin_edits_an_export_only_if_it_is_trusted(tmp_path):
    name = f"{ROOT}/tests/planted.py:Doubling"
    train(config := tiny_config(tmp_path, [name], training={"total_steps": 1}))
    with pytest.raises(LightronError, match=f"add `--trust {name}`"):
        export(config.output_dir, tmp_path / "out")
    assert (export(config.output_dir, tmp_path / "out", trust=[name]) / "edited").exists()
