"""Samples the weights that are being trained, under their stack.

Ranks that split weights or layers form a *replica*, which writes answers together. Axes that split
rows or the sequence in training split the prompts here, so each replica has its own:

    one row of tokens -> the stack's forward pass -> logits, gathered over the vocabulary -> a draw
    on the last stage -> the replica's other ranks

All replicas run as many passes, since `ep` and `fsdp2` communicate across them.
"""

import math
from collections.abc import Callable, Container, Sequence
from functools import cached_property, partial
from itertools import groupby

import torch
import torch.nn.functional as F
from pydantic import ByteSize
from torch import Tensor

from lightron_core.api import LightronError, Options, size_in_words
from lightron_core.api.family import Decoder, Model, States, TokenMixer
from lightron_core.api.learning import Prediction
from lightron_core.api.parallel import TOKENS, Trait
from lightron_core.api.sampling import Groups, Query, Sampler, SamplingOptions, free_memory
from lightron_core.api.tools import Trainer, World, changes_model
from lightron_plugins.samplers.batching import Batcher, Draft, Pass, rounded_slots
from lightron_plugins.samplers.drawing import draw

_MOST_SLOTS = 512  # more would hardly be faster, and their logits are large


class ModelSamplerOptions(Options):
    memory: ByteSize | None = None
    """The most that states may take on a rank, as in `8GiB`. By default half of what is free."""


class ModelSampler(Sampler):
    """The model itself, under the run's stack. Its answers are the same on any layout."""

    options_model = ModelSamplerOptions
    options: ModelSamplerOptions

    def set_up(self, trainer: Trainer[Model], world: World) -> None:
        super().set_up(trainer, world)
        mesh = trainer.ctx.mesh
        with mesh.setting_up():
            self._slices = mesh.group(*mesh.splitting("weights"))
            self._replica = mesh.group(*mesh.splitting("weights", "layers"))
            self._replicas = mesh.group(*mesh.splitting(*TOKENS))
        self._vocab = trainer.model.config.get_text_config().vocab_size
        self._slice_starts: list[int] = []
        self._keeps_states = self._can_keep_states()

    def start(self, queries: Sequence[Query], options: SamplingOptions) -> Callable[[], Groups]:
        groups = [[Draft(query, seed) for seed in query.seeds] for query in queries]
        # Another library's `generate` cannot wait for other ranks, so shards all do the same.
        is_decoder = isinstance(self.trainer.model, Decoder)
        is_sharded = any(Trait.SHARDS_STATE in each.does for each in self.trainer.stack.plugins)
        shares = self._replicas.size if is_decoder or not is_sharded else 1
        own = range(self._replicas.index % shares, len(groups), shares)
        if groups:
            write = self._write if is_decoder else self._write_by_generate
            write([groups[number] for number in own], options)
        found = {n: [draft.answer for draft in groups[n]] for n in own if not self._replica.index}
        answers = {n: group for theirs in self.world.gather(found) for n, group in theirs.items()}
        if not all(math.isfinite(sum(a.logprobs)) for group in answers.values() for a in group):
            raise LightronError("sampling: the model's logits are not finite.")
        return lambda: [answers[number] for number in range(len(groups))]

    def reserved_bytes(self, answers: int, length: int) -> int:
        if not isinstance(self.trainer.model, Decoder):
            return 0
        size = self._probed_states.slot_bytes(length)
        slots = min(rounded_slots(math.ceil(answers / self._replicas.size)), _MOST_SLOTS)
        return min(size * slots, max(size, self.options.memory or size * slots))

    def _write(self, groups: list[list[Draft]], options: SamplingOptions) -> None:
        trainer, training = self.trainer, self.trainer.ctx.config.training
        queries = [group[0].query for group in groups]
        length = max((len(query.ids) + query.max_new_tokens for query in queries), default=1)
        states = States(self._count_slots(sum(map(len, groups)), length), length)
        pass_tokens = training.micro_batch_size * training.seq_length
        batcher = Batcher(groups, states, pass_tokens, self._borders(length), trainer.ctx.device)
        with trainer.sampling(states.slots * self._probed_states.slot_bytes(length)):
            while self._anyone(batcher.has_work):
                work = batcher.next_pass()
                draws = torch.zeros(len(work.drafts), 3, dtype=torch.float64)
                self._run(work, partial(self._draw, work, options, draws))
                if work.drafts:
                    self._replica.all_reduce(draws, "batch").wait()
                batcher.finish_pass(work, draws.tolist())

    def _run(self, work: Pass, receive: Callable[[Prediction], None]) -> None:
        self.trainer.predict_uncut(work.row, work.sampling if self._keeps_states else None, receive)

    def _draw(
        self, work: Pass, options: SamplingOptions, draws: Tensor, prediction: Prediction
    ) -> None:
        """It runs on the last stage, where one rank draws for the replica."""
        logits = self._whole(*prediction.own_logits())
        if work.drafts and not self._slices.index:
            draws.copy_(_draw_for(work.drafts, logits, work.logits_rows, options))

    def _whole(self, own: Tensor, start: int) -> Tensor:
        """Logits of the whole vocabulary, from this rank's slice."""
        group = self._slices
        if group.size == 1 or own.shape[1] == self._vocab or not len(own):
            return own
        if not self._slice_starts:
            starts = torch.zeros(group.size, dtype=torch.long)
            group.all_gather(starts, torch.tensor([start]), "shape").wait()
            self._slice_starts = starts.tolist()
        ordered = sorted(set(self._slice_starts))
        widths = [b - a for a, b in zip(ordered, [*ordered[1:], self._vocab], strict=True)]
        slices = own.new_empty(group.size, len(own), max(widths))
        group.all_gather(slices, F.pad(own, (0, max(widths) - own.shape[1])), "activation").wait()
        holders = map(self._slice_starts.index, ordered)
        return torch.cat([slices[n, :, :w] for n, w in zip(holders, widths, strict=True)], 1)

    def _anyone(self, has_work: bool) -> bool:
        count = torch.tensor(int(has_work))
        self._replicas.all_reduce(count, "statistics").wait()
        return bool(count)

    def _count_slots(self, answers: int, length: int) -> int:
        """As many as are wanted, within the budget of each rank."""
        budget = self.options.memory or free_memory(self.trainer.ctx.device) // 2
        size = self._probed_states.slot_bytes(length)
        fitting, size, budget = min(self.world.gather((budget // max(1, size), size, budget)))
        if not fitting:
            raise self.error(
                f"the state of one answer needs {size_in_words(size)} on a rank, and the sampler's "
                f"`memory` is {size_in_words(budget)}. Raise that, or lower max_new_tokens."
            )
        return min(rounded_slots(max(1, answers)), fitting, _MOST_SLOTS)

    @cached_property
    def _probed_states(self) -> States:
        """What the token mixers ask for in a pass on padding."""
        states = States(slots=1, length=1)
        with self.trainer.sampling():
            self._run(self._idle_pass(states), lambda _: None)
        return states

    def _idle_pass(self, states: States) -> Pass:
        return Batcher([], states, 0, (), self.trainer.ctx.device).next_pass()

    def _borders(self, length: int) -> Container[int]:
        model = self.trainer.model
        assert isinstance(model, Decoder)
        return model.length_borders if self._keeps_states else range(length)

    def _can_keep_states(self) -> bool:
        """If not, each token takes a pass over all before it, which any model can do."""
        ctx = self.trainer.ctx
        changers = (plugin for plugin in ctx.stack.plugins if changes_model(plugin))
        changed = {module for each in changers for module in ctx.changed_by.get(each.name, ())}
        lacking = [
            path
            for path, module in self.trainer.model.named_modules()
            if isinstance(module, TokenMixer) and (not module.keeps_state or module in changed)
        ]
        if not (path := next((each[0] for each in self.world.gather(lacking) if each), None)):
            return True
        cause = f"{path} cannot go on from a state, so each token takes a pass over all before it"
        if any(axis.size > 1 for axis in ctx.mesh.splitting("sequence")):
            raise self.error(f"{cause}. That needs a stack which does not split the sequence.")
        self.world.console.warn(f"sampling is slow: {cause}")
        return False

    def _write_by_generate(self, groups: list[list[Draft]], options: SamplingOptions) -> None:
        """Within a forward pass on padding, where sharded weights are gathered as usual."""
        drafts = sorted((draft for group in groups for draft in group), key=lambda d: d.length)
        batches = [list(alike) for _, alike in groupby(drafts, key=lambda draft: draft.length)]

        def generate(_: Prediction) -> None:
            for alike in batches:
                for start in range(0, len(alike), _MOST_SLOTS):
                    _generate(self.trainer.model, alike[start : start + _MOST_SLOTS], options)

        with self.trainer.sampling():
            self.trainer.predict_uncut(self._idle_pass(States(1, 1)).row, None, generate)


def _generate(model: Model, drafts: list[Draft], options: SamplingOptions) -> None:
    def choose(logits: Tensor) -> list[int] | None:
        rows = [row for row, draft in enumerate(drafts) if not draft.is_finished]
        writing = [drafts[row] for row in rows]
        draws = _draw_for(writing, logits, rows, options).tolist()
        for draft, drawn in zip(writing, draws, strict=True):
            draft.add(*drawn)
        has_work = not all(draft.is_finished for draft in drafts)
        return [draft.answer.ids[-1] for draft in drafts] if has_work else None

    most = max(draft.query.max_new_tokens for draft in drafts)
    prompts, attachments = zip(*((d.query.ids, d.query.attachments) for d in drafts), strict=True)
    if any(attachments):
        model.generate(list(prompts), most, choose, attachments)
    else:
        model.generate(list(prompts), most, choose)


def _draw_for(
    drafts: list[Draft], logits: Tensor, rows: list[int], options: SamplingOptions
) -> Tensor:
    seeds, positions = [draft.seed for draft in drafts], [draft.length for draft in drafts]
    return draw(logits, rows, seeds, positions, options)
