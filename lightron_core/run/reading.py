"""One rank's share of the config's data: its micro-batches of each step and of an evaluation."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, product
from typing import Any

import torch

from lightron_core.batches import Row
from lightron_core.config.phases import PhaseSchedule, in_steps
from lightron_core.config.schema import Config
from lightron_core.data.corpus import Corpus, Cursors
from lightron_core.data.feed import Feed, Rows
from lightron_core.data.inputs import find_all_inputs
from lightron_core.data.opening import CorpusFacts
from lightron_core.data.prompts import Prompt, prompt_in
from lightron_core.errors import LightronError
from lightron_core.run.capacity import check_batch, check_model
from lightron_core.run.checks import check_ranks_agree
from lightron_core.run.identity import of_data, of_method
from lightron_core.run.models import RankModels, first_rank_first
from lightron_core.run.same_run import BAD_RECORD
from lightron_core.run.world import World


class DataFailure(LightronError):
    """A step's examples could not be read or made. All ranks raise it, before any update."""


class RankData:
    """All ranks make one. It tokenises what the cache does not have yet."""

    def __init__(
        self, world: World, config: Config, models: RankModels, trains: bool = True
    ) -> None:
        """Unless it `trains`, it has only the evaluation's own sources."""
        self._world, self._trainer = world, models.trainer
        self.schedule = PhaseSchedule(config)
        self._cursors: dict[int, Cursors] = {}  # as they were once each recent step had been read
        self._corpus: Corpus | None = None
        source, ctx = models.source, self._trainer.ctx
        if trains and config.dataset.is_given and world.size > 1:
            find = partial(find_all_inputs, config, source) if world.rank == 0 else lambda: None
            first_rank_first(world, source.hub, find)
        if ctx.reads_data:
            with world.watchdog.long_task(), world.console.tokenising() as progress:
                self._corpus = Corpus(config, source, progress, trains)
        self.facts: CorpusFacts = world.gather(self._corpus and self._corpus.facts)[0]
        self.config = ctx.config = in_steps(config, self.facts.epoch_rows)
        """With its length in steps, which may depend on the data."""
        training, length = config.training, self.facts.row_length
        check_batch(training.global_batch_size, world.machines, world.local_size, length)
        check_model(self._trainer, training, world.local_size, length)
        own = None
        if self._corpus:
            own = models.identity() | of_data(self._corpus.facts) | of_method(config)
        check_ranks_agree(world, "models or data", own)
        last, ahead = self.config.training.total_steps, config.dataset.num_workers
        self._feed = Feed(self.training_rows, ahead, last, self.schedule.has_stream)

    def close(self) -> None:
        self._feed.close()

    def resume(self, manifest: dict[str, Any]) -> None:
        if self._corpus:
            self._corpus.resume(manifest)
            self._cursors[manifest["step"]] = self._corpus.cursors()

    def next_rows(self, step: int) -> Iterator[list[Row]]:
        """`training_rows`, read ahead. If one rank cannot read its own, all raise DataFailure."""
        if not self.facts.reads_in_training:
            yield from self._feed.rows(step)
            return
        try:
            rows, failure = self._feed.rows(step), None
        except LightronError as error:
            rows, failure = [], str(error)
        failures = torch.tensor(int(failure is not None))
        self._trainer.everyone.all_reduce(failures, "statistics").wait()
        if failures:
            if self._world.rank == 0:
                with suppress(OSError):
                    (self.config.output_dir / BAD_RECORD).write_bytes(b"%d" % (step - 1))
            raise DataFailure(next(filter(None, self._world.gather(failure))))
        yield from rows

    def prompts(self, step: int) -> list[Prompt]:
        """For `rollouts`: all of a step's, on every rank."""
        size = self.schedule.at(step).training.micro_batch_size
        parts = self._trainer.deal(range(len(self.schedule.rows(step))), size)
        return self._gathered(parts, list(self.next_rows(step)))

    def evaluation_prompts(self) -> list[Prompt]:
        numbers = range(sum(self.facts.eval_rows.values()))
        return self._gathered(self._trainer.deal(numbers), self.evaluation_rows(numbers))

    def _gathered(self, parts: list[range], rows: Rows) -> list[Prompt]:
        own = zip(chain(*parts), map(prompt_in, chain(*rows)), strict=True)
        found = dict(chain(*self._world.gather(list(own))))
        return [found[number] for number in sorted(found)]

    def training_rows(self, step: int) -> Rows:
        """This rank's micro-batches."""
        slots = self.schedule.rows(step)
        size = self.schedule.at(step).training.micro_batch_size
        parts = self._trainer.deal(range(len(slots)), size)
        if not self._corpus:  # a rank that reads no data is dealt no rows
            return [[] for _ in parts]
        order = self._corpus.by_lane(slots)
        rows = [[self._corpus.training_row(order[n]) for n in part] for part in parts]
        if self.config.rollouts is None:  # or the rows are prompts, which other ranks may answer
            for tower, micro_batch in product(self._trainer.model.towers, rows):
                tower.read_ahead(micro_batch)
        self._cursors[step] = self._corpus.cursors()
        self._cursors.pop(step - self.config.dataset.num_workers - 2, None)
        return rows

    def evaluation_parts(self) -> list[tuple[str, range]]:
        """The numbers of all evaluation rows, a step's worth at a time, each with its source."""
        size, parts, first = self.config.training.global_batch_size, [], 0
        for name, count in self.facts.eval_rows.items():
            own = range(first, first + count)
            parts += [(name, own[start : start + size]) for start in range(0, count, size)]
            first += count
        return parts

    def evaluation_rows(self, numbers: range) -> Rows:
        corpus = self._corpus
        parts = self._trainer.deal(numbers)
        return [list(map(corpus.evaluation_row, part)) if corpus else [] for part in parts]

    def for_manifest(self, step: int) -> dict[str, Any]:
        """All ranks call it. It has, for each lane of a stream, the furthest that any has read."""
        cursors: Cursors = {}
        if self.schedule.has_stream:
            # A program's own examples move no stream, so an earlier step's cursors still hold.
            known = max((n for n in list(self._cursors) if n <= step), default=None)
            everyone = self._world.gather({} if known is None else self._cursors[known])
            found = (pair for theirs in everyone for pair in theirs.items())
            cursors = dict(sorted(found, key=lambda pair: pair[1].rows))
        streams = self._corpus.first_forms() if self._corpus else {}
        return {"cursors": cursors, "streams": streams, "token_rules": self.facts.revision}
