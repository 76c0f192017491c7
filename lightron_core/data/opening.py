"""Opens each phase's sources, at the turns that they have reached, and those for evaluation."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from lightron_core.cache import digest
from lightron_core.config import Config
from lightron_core.config.data import SourceOptions
from lightron_core.config.phases import PhaseSchedule
from lightron_core.data.in_place import TokenFileStore
from lightron_core.data.inputs import Input, evaluation_inputs, training_inputs
from lightron_core.data.order import PhaseMixture
from lightron_core.data.packing import PackedRows, Packing
from lightron_core.data.prepared import PreparedSource, checked_rows, describe, open_store
from lightron_core.data.prompts import objective_of_data
from lightron_core.data.stream.source import StreamedSource
from lightron_core.data.tokens import Progress
from lightron_core.errors import LightronError
from lightron_core.loading.hub import is_hub_name
from lightron_core.loading.source import ModelSource
from lightron_core.remote import is_url

LONG_ROW = 32_768
_CUT_PROMPTS = (
    "`dataset.packing: concat` cuts examples at the end of each row, and so parts some answers "
    "from their prompts. `whole` keeps them together"
)


@dataclass(frozen=True)
class CorpusFacts:
    """What ranks that read no data need to know of it."""

    identity: dict[str, Any]
    phases: dict[str, Any]
    """The same for each later phase that changes what is computed, by its first step."""
    is_text: bool
    has_prompts: bool
    is_chat: bool
    revised: list[str]
    """The hashes of the sources of which an earlier revision of their form made other ids."""
    revision: int
    """The sum of its forms', so that it rises with any of them."""
    streams: list[str]
    """Those of the streams."""
    row_length: float
    """The mean number of tokens in a row."""
    epoch_rows: int
    eval_rows: dict[str, int]
    """For each source, by its name."""
    reads_in_training: bool
    """Whether rows come from the data's own files, whose reading may fail."""
    summary: list[str]
    warnings: list[str]


def short_documents(length: float, seq_length: int) -> str | None:
    """A warning, if rows are long for the sake of documents that are far shorter."""
    if seq_length < LONG_ROW or length > seq_length / 8:
        return None
    return (
        f"rows have {seq_length:,} tokens, but documents only about {length:,.0f}. Attention stays "
        "within a document, so this teaches no long context. Use longer documents or shorter rows"
    )


def sampled_document_lengths(config: Config, model: ModelSource) -> list[float]:
    """Of each source that is on this machine: the mean, judged by its first records."""
    lengths = []
    for options in config.dataset.sources:
        if options.name and not any(is_hub_name(name) or is_url(name) for name in options.names):
            with suppress(LightronError):
                stream = StreamedSource(Input(options, "dataset", config, model), seed=0)
                lengths.append(stream.facts["document_length"])
    return lengths


class OpenedData:
    def __init__(
        self, config: Config, model: ModelSource, progress: Progress, trains: bool = True
    ) -> None:
        """Unless it `trains`, it opens only the evaluation's own sources."""
        self._config, self._model, self._progress = config, model, progress
        self._objective = objective_of_data(config)
        self._schedule = PhaseSchedule(config)
        self.sources: dict[str, PreparedSource | StreamedSource] = {}
        self.names: dict[str, str] = {}
        self._origins: dict[str, str] = {}  # the key of what each choice of options last stood for
        self.mixes: list[PhaseMixture] = []
        self.packed: list[PackedRows] = []
        self._found: list[dict[str, Any]] = []  # the facts of each source of each phase
        self._revisions: dict[str, int] = {}
        self._summary: list[str] = []
        self._warnings: list[str] = []
        self._held_out: set[str] = set()  # the origins of the first phase
        self._held_out_files: set[str] = set()
        identities = [self._open_phase(0) if trains else {"dataset": {}}]
        self.training = list(self.packed)
        identities += map(self._open_phase, range(1, len(self._schedule.configs) if trains else 0))
        eval_rows = self._open_evaluation()
        is_chat = any(facts["is_chat"] for facts in self._found)
        if self._config.dataset.chat_template_kwargs and trains and not is_chat:
            self._warnings.append(
                "dataset.chat_template_kwargs has no effect: no chat template is used"
            )
        self.facts = CorpusFacts(
            identity=identities[0]["dataset"],
            phases={
                str(start): identity
                for start, before, identity in zip(
                    self._schedule.starts[1:], identities, identities[1:], strict=False
                )
                if identity != before
            },
            is_text=any(facts["is_text"] for facts in self._found),
            has_prompts=any(facts["is_text"] and facts["has_labels"] for facts in self._found),
            is_chat=is_chat,
            revised=[facts["content"] for facts in self._found if facts["is_revised"]],
            revision=sum(self._revisions.values()),
            streams=[s.key for s in self.sources.values() if isinstance(s, StreamedSource)],
            row_length=min((rows.facts["tokens"] / len(rows) for rows in self.training), default=1),
            epoch_rows=sum(map(len, self.training)),
            eval_rows=eval_rows,
            reads_in_training=self._schedule.has_stream
            or any(isinstance(r.store, TokenFileStore) or r.store.attachments for r in self.packed),
            summary=self._summary,
            warnings=list(dict.fromkeys(self._warnings)),
        )

    def _open_phase(self, phase: int) -> dict[str, Any]:
        """Open its sources, each at the turn that it has reached. Returns what identifies it."""
        config = self._schedule.configs[phase]
        first_row = self._schedule.first_rows[phase]
        dataset, objective = config.dataset, self._objective
        if dataset.cross_document and (objective.documents_per_example > 1 or objective.fields):
            raise LightronError("dataset.cross_document: this objective needs its examples apart.")
        earlier = self.mixes[-1].turns_before(first_row) if self.mixes else Counter[str]()
        keys: list[str] = []
        for data in training_inputs(config, self._model, phase):
            keys.append(self._open_source(data, phase, keys, earlier))
        longest = max(facts["document_length"] for facts in self._found[-len(keys) :])
        warning = short_documents(longest, config.training.seq_length)
        if warning and not dataset.cross_document and dataset.packing == "concat":
            self._warnings.append(warning)
        total = sum(source.weight for source in dataset.sources)
        weights = [source.weight for source in dataset.sources]
        if not self.mixes or (self.mixes[-1].keys, self.mixes[-1].weights) != (keys, weights):
            self.mixes.append(PhaseMixture(first_row, keys, weights, earlier))
        identity = dataset.model_dump(include={"packing", "shuffle", "overlong", "cross_document"})
        identity["tokens"] = [facts["content"] for facts in self._found[-len(keys) :]]
        identity["weights"] = [weight / total for weight in weights]
        identity["holdout"] = self._holdout
        identity["streaming"] = dataset.streaming or None
        sizes = config.training.model_dump(include={"global_batch_size", "seq_length"})
        return {"dataset": identity, "training": sizes}

    def _open_source(
        self, data: Input, phase: int, others: list[str], earlier: Counter[str]
    ) -> str:
        """Returns its key, which is the same in each phase that reads the same tokens."""
        config = self._schedule.configs[phase]
        start = self._schedule.starts[phase]
        dataset, options, place = config.dataset, data.options, data.place
        self._warnings += [f"{place}: {warning}" for warning in data.records.warnings]
        files = data.records.origins()
        origin = digest([files, options.model_dump(exclude={"weight", "name", "ignored_columns"})])
        if not phase:
            self._held_out.add(origin)
            self._held_out_files.update(files)
        elif self._holdout and origin not in self._held_out and self._held_out_files & set(files):
            self._warnings.append(
                f"{place}: from step {start}, the run trains on what eval.holdout holds out of "
                f"{min(self._held_out_files & set(files))}. To keep it out, repeat the first "
                "phase's source as it is in a `mixture`"
            )
        packing = Packing.of(
            config,
            self._objective,
            self._holdout if origin in self._held_out else 0.0,
        )
        if dataset.streaming:
            if packing.holdout:
                raise LightronError(f"{place}: a stream would read what eval.holdout holds out.")
            stream = StreamedSource(data, config.training.seed)
            key = _key(stream.key, others)
            kept = self.sources.setdefault(key, stream)
            assert isinstance(kept, StreamedSource)
            kept.use(earlier[key], packing, dataset.cross_document, stream)
            facts = stream.facts
            description = stream.describe()
        else:
            store = open_store(data, self._progress)
            rows = checked_rows(store, packing, dataset.cross_document, options.name, place)
            key = _key(store.facts["content"], others)
            kept = self.sources.setdefault(
                key, PreparedSource(config.training.seed, len(self.sources))
            )
            assert isinstance(kept, PreparedSource)
            kept.use(earlier[key], rows, dataset.shuffle)
            self.packed.append(rows)
            facts = store.facts | {
                "has_labels": store.has_labels,
                "document_length": rows.facts["tokens"] / rows.facts["examples"],
            }
            description = describe(rows, True)
        self._found.append(facts)
        self._revisions[data.form.name] = data.form.revision
        self.names.setdefault(key, _name(options))
        self._warnings += facts["warnings"]
        if facts["is_text"] and facts["has_labels"] and packing.method == "concat":
            self._warnings.append(_CUT_PROMPTS)
        if self._origins.setdefault(origin, key) not in (key, *others):
            self._warnings.append(
                f"{place}: {options.name} is read another way from step {start}, and so starts over"
            )
        line = f"{options.name}: {description}"
        if not phase or not any(known.endswith(line) for known in self._summary):
            self._summary.append(f"from step {start:,}, {line}" if phase else line)
        return key

    @property
    def _holdout(self) -> float:
        return (self._config.eval and self._config.eval.holdout) or 0.0

    def _open_evaluation(self) -> dict[str, int]:
        """It keeps to the first phase's settings, so that all of a run's losses can be compared."""
        config = self._config
        most = self._config.eval.max_samples if self._config.eval else None
        packing = replace(
            Packing.of(config, self._objective, self._holdout),
            max_samples=most,
        )
        inputs = evaluation_inputs(config, self._model)
        sources: Sequence[SourceOptions] = [data.options for data in inputs]
        stores = [open_store(data, self._progress) for data in inputs]
        if self._holdout:
            sources = config.dataset.sources
            stores = [rows.store for rows in self.training]
            packing = replace(packing, takes_held_out=True)
        self.evaluation: list[PackedRows] = []
        counts: dict[str, int] = {}
        for source, store in zip(sources, stores, strict=True):
            place = "eval.holdout" if self._holdout else "eval"
            rows = checked_rows(store, packing, config.dataset.cross_document, source.name, place)
            self.evaluation.append(rows)
            self.packed.append(rows)
            self._warnings += store.facts["warnings"]
            self._summary.append(f"evaluation on {source.name}: {describe(rows, False)}")
            name = _name(source)
            counts[f"{name} ({len(counts)})" if name in counts else name] = len(rows)
        return counts


def _name(source: SourceOptions) -> str:
    return "+".join(source.names) + (f":{source.subset}" if source.subset else "")


def _key(content: str, others: list[str]) -> str:
    """A mixture that lists the same data twice has two sources."""
    return f"{content}.{sum(other.startswith(content) for other in others)}"
