"""One rank, set up for a config: its model, its data, and its weights as of the last checkpoint."""

import json
import math
from collections.abc import Callable
from typing import Any

from lightron_core.checkpoint.resuming import (
    TOKEN_RULES,
    find_checkpoint,
    hub_of_run,
    resolve_run_model,
)
from lightron_core.checkpoint.state import restore
from lightron_core.config import Config
from lightron_core.data.corpus import Corpus, CorpusFacts, evaluation_sources, training_sources
from lightron_core.data.feed import Rows
from lightron_core.data.sources import pin_commits
from lightron_core.engine.batch import Row
from lightron_core.engine.stack import Stack
from lightron_core.engine.trainer import Trainer
from lightron_core.errors import LightronError
from lightron_core.model.hub import Hub
from lightron_core.model.source import ModelSource
from lightron_core.model.weights import FirstWeights
from lightron_core.report.console import Console
from lightron_core.run.capacity import check_batch, check_model
from lightron_core.run.checks import check_ranks_agree, code_versions
from lightron_core.run.world import World

# Keys of transformers' config that do not change what is trained.
_INCIDENTAL = {
    "_name_or_path",
    "transformers_version",
    "dtype",
    "architectures",
    "use_cache",
    "bos_token_id",
    "eos_token_id",
}


class Session:
    def __init__(self, world: World, config: Config) -> None:
        self.world, self.config = world, config
        self.console = Console(silent=world.rank > 0)
        world.watchdog.timeout = config.training.hang_timeout
        self._long_task = world.watchdog.long_task
        device = world.connect(config.training.device)
        check_ranks_agree(world, "configs", config.model_dump(mode="json"))
        stack = Stack(config.plugins)
        check_ranks_agree(world, "code", code_versions(stack))
        self._machines = math.ceil(world.size / world.local_size)
        check_batch(config, self._machines, world.local_size)
        self.source = self._resolve_model()
        self.trainer = Trainer(config, self.source, device, world.store, stack)
        self.ctx = self.trainer.ctx
        check_model(self.trainer, device, world.local_size, row_length=1)
        with self._long_task():
            self._first_weights = FirstWeights(self.source, self.trainer.model, self.ctx)
        self._corpus: Corpus | None = None

    def _resolve_model(self) -> ModelSource:
        """The first rank asks the hub for the model's commits, and the others keep to them."""
        source = None
        if self.world.rank == 0:
            with self._long_task():
                source = resolve_run_model(self.config, hub_of_run(self.config))
        commits = self.world.gather(source and source.hub.commits)[0]
        with self._long_task():
            return source or resolve_run_model(self.config, Hub(commits))

    def load_data(self) -> None:
        config, world, hub = self.config, self.world, self.source.hub
        if world.rank == 0:
            evaluation = (("eval", source) for source in evaluation_sources(config))
            with self._long_task():
                for place, source in (*training_sources(config).items(), *evaluation):
                    pin_commits(source, place, hub)
        hub.commits |= world.gather(hub.commits)[0]
        if self.ctx.reads_data:
            with self._long_task(), self.console.tokenising() as progress:
                self._corpus = Corpus(config, self.source, progress)
        self.data: CorpusFacts = world.gather(self._corpus and self._corpus.facts)[0]
        check_batch(config, self._machines, world.local_size, self.data.row_length)
        check_model(self.trainer, self.ctx.device, world.local_size, self.data.row_length)
        self.identity = self._identity()
        check_ranks_agree(world, "models or data", self.identity if self._corpus else None)

    def load_weights(self, tidy: bool) -> int:
        """From the newest checkpoint, whose step is returned, or else the first weights."""
        warn = self.console.warn
        reader = find_checkpoint(
            self.world, self.config, self.identity, self.data.revised, warn, tidy
        )
        if reader is None:
            self.start_afresh()
            return 0
        self.identity["model"] = reader.checkpoint.manifest["identity"]["model"]
        with self._long_task():
            self.trainer.allocate()
            for note in restore(self.trainer, reader):
                warn(note)
        return int(reader.checkpoint.manifest["step"])

    def start_afresh(self) -> None:
        with self._long_task():
            self.trainer.allocate()
            self._first_weights.fill(self.config.training.seed)

    def about(self) -> dict[str, Any]:
        """What each of the run's checkpoints says of it."""
        commits = self.source.hub.commits
        return {"identity": self.identity, "commits": commits, "token_rules": TOKEN_RULES}

    def resolved_config(self) -> dict[str, Any]:
        """The config with its defaults, and with commits for the revisions of hub names."""
        values = self.config.model_dump(mode="json")
        data = values["dataset"]["mixture"] or [values["dataset"]]
        for kind, section in (("models", values["model"]), *(("datasets", each) for each in data)):
            section["revision"] = self.source.hub.pinned(kind, section["name"], section["revision"])
        return values

    def training_rows(self, step: int, read: Callable[[int], Row] | None = None) -> Rows:
        size = self.config.training.global_batch_size
        read = read or (lambda place: self._readable().training_row(place))
        return [
            list(map(read, part))
            for part in self.trainer.deal(range((step - 1) * size, step * size))
        ]

    def evaluate(self, step: int, stops: Callable[[], bool] = lambda: False) -> dict[str, Any]:
        """The loss over all evaluation rows, each once, as a line of metrics.

        It is empty if `stops` was true on some rank before the end.
        """
        rows, size = range(self.data.eval_rows), self.config.training.global_batch_size
        if not rows:
            raise LightronError(
                "eval: the config has no such section. Add `eval: {name: FILE}` or, to a run that "
                "has not begun, `eval: {holdout: 0.05}`."
            )
        total, targets = 0.0, 0
        for first in range(0, len(rows), size):
            parts = self.trainer.deal(rows[first : first + size])
            batches = [[self._readable().evaluation_row(index) for index in part] for part in parts]
            work = self.trainer.start_step(step, batches, training=False)
            self.trainer.run_passes(work)
            totals = self.trainer.totals(work, stops())
            if totals.stop and first + size < len(rows):
                return {}
            total += totals.loss * work.targets
            targets += work.targets
        loss = total / targets
        perplexity = math.inf if loss > 700 else math.exp(loss)
        return {
            "step": step,
            "eval_loss": loss,
            "eval_perplexity": perplexity,
            "eval_tokens": targets,
        }

    def _readable(self) -> Corpus:
        assert self._corpus, "rows are dealt only to ranks that read data"
        return self._corpus

    def _identity(self) -> dict[str, Any]:
        """All that makes this run the run that it is."""
        config, data = self.config, self._corpus.facts if self._corpus else self.data
        model = {k: v for k, v in self.source.config.to_dict().items() if k not in _INCIDENTAL}
        identity = {
            "model": {
                "config": model,
                "first_weights": self._first_weights.fingerprint(),
                "router_bias_rate": config.model.router_bias_rate,
            },
            "plugins": self.ctx.stack.model_changes(),
            "dataset": data.identity,
            "training": config.training.model_dump(
                include={"seed", "global_batch_size", "seq_length"}
            ),
        }
        return dict(json.loads(json.dumps(identity, default=str)))
