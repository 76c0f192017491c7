"""Plugins that do what the released API allowed, in the ways that an adapter must follow."""

import math

import pytest
import torch
import torch.nn.functional as F
from helpers import console_of

from lightron_core import (
    Attention,
    Batch,
    Engine,
    Head,
    Objective,
    Plugin,
    Terms,
    Trait,
    hookimpl,
)
from lightron_core.testing import tiny_config

PAIR = {"prompt": [1, 2], "chosen": [3, 4], "rejected": [5]}


class KeepsBatches(Plugin):
    @hookimpl(wrapper=True)
    def schedule_step(self, step):
        return (yield)


class CopiesBatches(Plugin):
    @hookimpl(wrapper=True)
    def schedule_step(self, step):
        step.batches[:] = [Batch(dict(b.fields), b.places, dict(b.extras)) for b in step.batches]
        return (yield)


class HalvesLoss(Plugin):
    does = (Trait.CHANGES_MODEL,)

    @hookimpl
    def wrap_model(self, model):
        inner = model.objective.loss
        model.objective.loss = lambda prediction: Terms(inner(prediction).loss / 2)


class HalvingHead(Head):
    def forward(self, x, targets, scored, tied):
        return F.cross_entropy(x.flatten(0, 1) @ tied.T, targets.flatten(), reduction="sum") / 2


class HalvingScore(Head):
    def score(self, logits, targets, size, grad):
        loss, gradient = super().score(logits, targets, size, grad)
        return loss / 2, gradient / 2


class SwapsHead(Plugin):
    kind = HalvingHead

    @hookimpl
    def wrap_model(self, model):
        model.lm_head.__class__ = self.kind


class SwapsScore(SwapsHead):
    kind = HalvingScore


class Watches(Plugin):
    @hookimpl
    def wrap_model(self, ctx, model):
        def first_values(box):
            ctx.warnings.append("a late warning")
            return torch.ones(box.sizes)

        def keep(module, inputs, output):
            self.output, self.copy = output.detach(), output.detach().clone()

        ctx.ledger["model.norm.weight"].first_values = first_values
        model.modules_of(Attention)[0].q_proj.register_forward_hook(keep)

    @hookimpl(wrapper=True)
    def schedule_step(self, ctx, step):
        ctx.config = ctx.config.changed(training={"max_grad_norm": 1e-3})
        seen = step.metrics["losses"] = []
        step.before_backward.append(lambda _: seen.append(float(step.loss) / step.targets))
        step.after_update.append(lambda: step.metrics.update(clip=step.clip_factor))
        step.after_update.append(lambda: setattr(step, "notes", ["a late note"]))
        done = yield
        step.metrics["is_kept"] = self.output.equal(self.copy)
        return done


class ByMixin:
    pairs = True


class Margin(Objective):
    form, documents = "hinge", 0  # its own, whatever Lightron comes to call things

    def loss(self, prediction):
        assert prediction.batch["pair_start"].shape == prediction.logprobs.shape
        return Terms(-prediction.total(prediction.logprobs, "pair")[prediction.opens_pair].sum())


class PairsByMixin(ByMixin, Margin):
    pass


class PairsByProperty(Margin):
    @property
    def pairs(self):
        return True


def config_with(folder, *plugins, **changes):
    names = [each if isinstance(each, str) else f"{__file__}:{each.__name__}" for each in plugins]
    return tiny_config(folder, names, "llama", **changes)


def second_step(config):
    with Engine(config) as engine:
        return [engine.train_step() for _ in range(2)][1]


@pytest.mark.parametrize("objective", ["next-token", "dpo"])
def test_a_copied_batch_trains_as_its_original(tmp_path, objective):
    copied = second_step(config_with(tmp_path, CopiesBatches, objective=objective))
    plain = second_step(config_with(tmp_path, KeepsBatches, objective=objective))
    assert (copied["loss"], copied["grad_norm"]) == (plain["loss"], plain["grad_norm"])


@pytest.mark.parametrize("plugin", [HalvesLoss, SwapsHead, SwapsScore])
def test_a_plugin_may_change_the_loss_on_its_way(tmp_path, plugin):
    still = {"training": {"learning_rate": 1e-30}}
    halved = second_step(config_with(tmp_path, plugin, **still))
    plain = second_step(config_with(tmp_path, **still))
    for key in ("loss", "grad_norm"):
        assert halved[key] == pytest.approx(plain[key] / 2, rel=1e-10)


def test_what_a_plugin_reads_and_posts_during_a_run(tmp_path):
    line = second_step(config := config_with(tmp_path, Watches, "lora"))
    assert line["losses"][0] > 0 and line["losses"][-1] == pytest.approx(line["loss"])
    assert line["clip"] == pytest.approx(1e-3 / line["grad_norm"], rel=1e-4) and line["is_kept"]
    shown = console_of(config)
    assert shown.count("a late warning") == 1 and "a late note" in shown


@pytest.mark.parametrize("objective", [PairsByMixin, PairsByProperty])
def test_an_objective_says_in_any_way_that_it_takes_pairs(tmp_path, objective):
    with Engine(config_with(tmp_path, objective=f"{__file__}:{objective.__name__}")) as engine:
        [logprobs] = engine.logprobs([PAIR])
        loss = engine.forward_backward([PAIR, PAIR])["loss"]
    assert len(logprobs) == 3 and math.isclose(loss, -logprobs.sum())


class FollowsWraps(Plugin):
    @hookimpl
    def wrap_model(self, ctx):
        self.has_adapters = []
        ctx.stack.after_each_wrap(
            lambda: self.has_adapters.append(any(each.declaration.added for each in ctx.ledger))
        )


def test_a_plugin_acts_after_each_later_wrap(tmp_path):
    with Engine(config_with(tmp_path, FollowsWraps, "lora")) as engine:
        assert set(engine.trainer.stack.plugins[0].has_adapters) == {True}
