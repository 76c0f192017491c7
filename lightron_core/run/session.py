"""One rank, set up for a config: its model, its data, and its weights as of the last checkpoint."""

import math
from collections.abc import Callable
from itertools import chain
from typing import Any, TypeVar

import torch.distributed as dist

from lightron_core.batches import Row
from lightron_core.checkpoint.frozen import FrozenPart, frozen_checksums
from lightron_core.checkpoint.origin import Origin
from lightron_core.checkpoint.state import REFERENCE, frozen_keys, held_state, restore
from lightron_core.checkpoint.storage import Reader
from lightron_core.config import Config
from lightron_core.config.phases import PhaseSchedule, in_steps
from lightron_core.config.schema import ModelOptions
from lightron_core.data.corpus import Corpus, Cursors
from lightron_core.data.feed import Rows
from lightron_core.data.opening import CorpusFacts, evaluation_sources, training_sources
from lightron_core.data.sources import pin_commits
from lightron_core.engine.plugin import Plugin
from lightron_core.engine.stack import Stack
from lightron_core.engine.trainer import Trainer
from lightron_core.loading.source import ModelSource
from lightron_core.loading.weights import FirstWeights
from lightron_core.model.base import Model
from lightron_core.report.console import Console
from lightron_core.run.assembly import assemble
from lightron_core.run.capacity import check_batch, check_model
from lightron_core.run.checks import check_ranks_agree, code_versions
from lightron_core.run.choosing import (
    auto_plugins,
    choose_kernels,
    join_where_they_pay,
    with_precision,
)
from lightron_core.run.identity import (
    Identity,
    of_data,
    of_method,
    of_model,
    of_plugins,
    of_teacher,
)
from lightron_core.run.resuming import (
    TOKEN_RULES,
    find_checkpoint,
    has_older_rules,
    hub_of_run,
    newest_manifest,
    resolve_run_model,
)
from lightron_core.run.second_model import attach_second, resolve_second
from lightron_core.run.world import World

T = TypeVar("T")


class Session:
    def __init__(self, world: World, config: Config, teacher: ModelOptions | None = None) -> None:
        """`teacher` stands in for the model that the objective names."""
        config = in_steps(config)
        self.world = world
        self.config = config
        self.schedule = PhaseSchedule(config)
        self._cursors: dict[int, Cursors] = {}  # as they were once each recent step had been read
        self.console = Console(silent=world.rank > 0)
        world.watchdog.timeout = config.training.hang_timeout
        self._long_task = world.watchdog.long_task
        is_joined = dist.is_initialized()
        device = world.connect(config.training.device)
        store = None if is_joined else world.store
        check_ranks_agree(world, "configs", config.model_dump(mode="json"))
        stack = Stack(config.plugins)
        check_ranks_agree(world, "code", code_versions(stack))
        self._machines = math.ceil(world.size / world.local_size)
        for phase in self.schedule.configs:
            check_batch(phase, self._machines, world.local_size)

        self._hub = hub_of_run(config)
        self.source = self._first_rank_first(lambda: resolve_run_model(config, self._hub))
        newest = newest_manifest(config)
        self.newest_step: int = newest.get("step", 0)
        """Of the checkpoints that there were at the start."""
        settled = with_precision(world, config, device, newest)
        self._precision = settled.training.precision
        self._auto_plugins = auto_plugins(config, stack.plugins)
        self.trainer = assemble(settled, self.source, device, store, stack, newest)
        self.ctx = self.trainer.ctx
        check_model(self.trainer, device, world.local_size, row_length=1)
        self._prove_kernels()
        other = self._first_rank_first(lambda: resolve_second(self.trainer, self.source, teacher))
        second = attach_second(self.trainer, other, store)
        self.ctx.config = config
        # A reference is part of the run's state. A teacher is read from its own files each time.
        self.saved = [self.trainer, *([second] if second and other is self.source else [])]
        self._weights = {self.trainer: self._open_weights(self.trainer, self.source)}
        if second and other:
            self._weights[second] = self._open_weights(second, other)
        self.origin = self._weights[self.trainer].origin
        self.notes = self._weights[self.trainer].notes
        self.frozen_part: FrozenPart | None = None
        self.data_kinds: set[str] = set()
        """`text` and `chat`, once the run has met them. They decide the files of its tokenizer."""
        self._corpus: Corpus | None = None
        self.data: CorpusFacts | None = None
        self.identity = self._identity()

    def _prove_kernels(self) -> None:
        with self._long_task():
            choices = choose_kernels(self.trainer)
        own = {name: (choice.name, choice.failures) for name, choice in choices.items()}
        found = [
            (name, *each) for theirs in self.world.gather(own) for name, each in theirs.items()
        ]
        if used := dict.fromkeys(f"{kernel} for {name}" for name, kernel, _ in found):
            self.ctx.facts["kernels"] = ", ".join(used)
        self.ctx.warnings += dict.fromkeys(each for *_, failures in found for each in failures)

    def add_auto_plugins(self, done: int) -> None:
        steps = self.config.training.total_steps - done
        join_where_they_pay(self.world, self.trainer, self._auto_plugins, steps)

    def _first_rank_first(self, ask: Callable[[], T]) -> T:
        """The first rank asks the hub what names stand for, and the others keep to that."""
        with self._long_task():
            answers = [ask()] if self.world.rank == 0 else []
        self._hub.commits |= self.world.gather(self._hub.commits)[0]
        with self._long_task():
            return answers[0] if answers else ask()

    def _open_weights(self, trainer: Trainer[Model], source: ModelSource) -> FirstWeights:
        with self._long_task():
            return FirstWeights(source, trainer.model, trainer.ctx)

    def load_data(self) -> CorpusFacts:
        config, world = self.config, self.world

        def pin_all() -> None:
            evaluation = (("eval", source) for source in evaluation_sources(config))
            phases = (
                training_sources(each, n).items() for n, each in enumerate(self.schedule.configs)
            )
            for place, source in chain(*phases, evaluation):
                pin_commits(source, place, self._hub)

        if config.dataset.is_given:
            self._first_rank_first(pin_all if world.rank == 0 else lambda: None)
        if self.ctx.reads_data:
            with self._long_task(), self.console.tokenising() as progress:
                self._corpus = Corpus(config, self.source, progress)
        self.data = data = world.gather(self._corpus and self._corpus.facts)[0]
        self.config = self.ctx.config = in_steps(config, data.epoch_rows)
        check_batch(config, self._machines, world.local_size, data.row_length)
        check_model(self.trainer, self.ctx.device, world.local_size, data.row_length)
        self.identity = self._identity()
        check_ranks_agree(world, "models or data", self.identity if self._corpus else None)
        return data

    def load_weights(self, tidy: bool) -> int:
        """From the newest checkpoint, whose step is returned, or else the first weights."""
        warn = self.console.warn
        reader = find_checkpoint(self.world, self.config, self.identity, self.data, warn, tidy)
        if reader is None:
            self._explain_fresh_start()
            self.start_afresh()
            return 0
        manifest = reader.checkpoint.manifest
        self.data_kinds |= set(manifest.get("data_kinds", ()))
        if self._corpus:
            self._corpus.resume(manifest, has_older_rules(manifest))
            self._cursors[manifest["step"]] = self._corpus.cursors()
        before = manifest.get("precision", self._precision)
        if self.config.training.precision == "auto" and before != self._precision:
            warn(f"the run was in {before}, and goes on in {self._precision} on this hardware")
        self.identity["model"] = manifest["identity"]["model"]
        self.origin = Origin.of(reader.checkpoint) or self.origin
        with self._long_task():
            for trainer, first_weights in self._weights.items():
                trainer.allocate()
                # Earlier releases kept no reference under `lora` with a router's bias.
                has_reference = any(key.startswith(REFERENCE) for key in reader.shapes)
                if trainer not in self.saved or (trainer.ctx.is_second_model and not has_reference):
                    first_weights.fill(self.config.training.seed)
                    continue
                for note in restore(trainer, reader):
                    warn(note)
            self._find_frozen_part(reader)
        return int(manifest["step"])

    def _find_frozen_part(self, reader: Reader) -> None:
        """Later checkpoints share this one's, unless the run now freezes other tensors."""
        keys = {key for trainer in self.saved for key in frozen_keys(trainer)}
        if keys and keys == reader.frozen_keys:
            held = (each for trainer in self.saved for each in held_state(trainer))
            self.frozen_part = FrozenPart(reader.checkpoint, frozen_checksums(held))

    def _explain_fresh_start(self) -> None:
        if earlier := self._weights[self.trainer].earlier_run:
            self.console.warn(
                f"this run takes only the weights of {earlier.path}: the data starts over, and so "
                "do the optimizer and the learning rate. `lightron branch` goes on with all of them"
            )

    def start_afresh(self) -> None:
        with self._long_task():
            for trainer, first_weights in self._weights.items():
                trainer.allocate()
                first_weights.fill(self.config.training.seed)

    def about(self) -> dict[str, Any]:
        """What each of the run's checkpoints says of it."""
        stack, naming = self.ctx.stack, self.trainer.model.naming
        choices = zip(stack.plugins, self.config.plugins, strict=True)
        editors = [c.name for p, c in choices if type(p).edit_export is not Plugin.edit_export]
        return {
            "identity": self.identity,
            "commits": self._hub.commits,
            "precision": self._precision,
            "token_rules": TOKEN_RULES,
            "data_kinds": sorted(self.data_kinds),
            "streams": self._corpus.first_forms() if self._corpus else {},
            "export_editors": editors,
            **self.origin.for_manifest(),
            "renamed": naming.renamed({e.name: e.shape for e in self.ctx.ledger}) if naming else {},
        }

    def resolved_config(self) -> dict[str, Any]:
        """The config with its defaults, and with commits for the revisions of hub names."""
        values = self.config.model_dump(mode="json")
        data = values["dataset"]["mixture"] or [values["dataset"]]
        for kind, section in (("models", values["model"]), *(("datasets", each) for each in data)):
            section["revision"] = self.source.hub.pinned(kind, section["name"], section["revision"])
        return values

    def training_rows(self, step: int, read: Callable[[int], Row] | None = None) -> Rows:
        """This rank's micro-batches. `read` stands in for the data."""
        places = self.schedule.rows(step)
        size = self.schedule.at(step).training.micro_batch_size
        parts = self.trainer.deal(range(len(places)), size)
        if read:
            return [[read(places[n]) for n in part] for part in parts]
        if not self._corpus:  # a rank that reads no data is dealt no rows
            return [[] for _ in parts]
        order = self._corpus.by_lane(places)
        rows = [[self._corpus.training_row(order[n]) for n in part] for part in parts]
        self._cursors[step] = self._corpus.cursors()
        self._cursors.pop(step - self.config.dataset.num_workers - 2, None)
        return rows

    def cursors_after(self, step: int) -> Cursors:
        """All ranks call it. For each lane of a stream, the furthest that any has read it."""
        if not self.schedule.has_stream:
            return {}
        # A program's own examples move no stream, so an earlier step's cursors still hold.
        known = max((n for n in list(self._cursors) if n <= step), default=None)
        everyone = self.world.gather({} if known is None else self._cursors[known])
        cursors = (pair for theirs in everyone for pair in theirs.items())
        return dict(sorted(cursors, key=lambda pair: pair[1].rows))

    def evaluation_rows(self, places: range) -> Rows:
        return [
            list(map(self._readable().evaluation_row, part)) if part else []
            for part in self.trainer.deal(places)
        ]

    def _readable(self) -> Corpus:
        assert self._corpus, "rows are dealt only to ranks that read data"
        return self._corpus

    def _identity(self) -> Identity:
        teacher = next((w for t, w in self._weights.items() if t not in self.saved), None)
        return {
            **of_model(self._weights[self.trainer]),
            **of_teacher(teacher),
            **of_data(self._corpus.facts if self._corpus else self.data),
            **of_plugins(self.ctx.stack),
            **of_method(self.config),
        }
