"""Every key of a config. docs/configuration.md is generated from these classes."""

import codecs
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_serializer,
    model_validator,
)

from lightron_core.config.options import Options

Beta = Annotated[float, Field(ge=0, lt=1)]
Column = Literal[
    "text", "messages", "prompt", "completion", "input_ids", "labels", "chosen", "rejected"
]


class PluginChoice(Options):
    """A plugin, family, objective or optimizer: a name alone, or `name: {options}`."""

    name: str
    options: dict[str, Any]

    @model_validator(mode="before")
    @classmethod
    def _from_yaml(cls, item: Any) -> Any:
        if isinstance(item, str):
            return {"name": item, "options": {}}
        if isinstance(item, dict) and len(item) == 1:
            [(name, options)] = item.items()
            if isinstance(options, dict | None):
                return {"name": name, "options": options or {}}
        raise ValueError(f"write one plugin an item, as `name` or `name: {{size: 2}}`, not {item}")

    @model_serializer
    def _to_yaml(self) -> Any:
        return {self.name: self.options} if self.options else self.name


class ModelOptions(Options):
    """What is trained."""

    name: str | None = None
    """A hub name, a transformers folder, or a Lightron run or checkpoint folder."""
    revision: str | None = None
    """The branch, tag or commit of a hub model. A run keeps to the commit that it began with."""
    weights: Literal["pretrained", "random"] | None = None
    """Where the first weights come from: `pretrained` with a name, else `random`."""
    config: dict[str, Any] = {}
    """transformers' own keys, `model_type` included. They override the named model's."""
    family: PluginChoice | None = None
    """What builds it; by default its `model_type`. `transformers` takes that library's module."""
    frozen: list[str] = []
    """Parameters that are not trained, by patterns such as `embed_tokens` or `layers.[0-3]`."""
    new_tokens: list[str] = []
    """Special tokens to add to the tokenizer. The embedding grows to hold them."""
    tokenizer: str | None = None
    """A hub name, a folder or `bytes`. By default the model's, or `bytes` without a name."""
    router_bias_rate: NonNegativeFloat = 0.0
    """Balance experts without a loss: each step moves a bias on their scores by this much."""
    trust_remote_code: bool = False
    """Allow Python code from the model's or tokenizer's repository to run."""

    @model_validator(mode="after")
    def _has_a_source(self) -> Self:
        if self.name is None and "model_type" not in self.config:
            raise ValueError("give `name`, or a `config` with a `model_type` such as llama")
        if self.name is None and self.weights == "pretrained":
            raise ValueError("`weights: pretrained` needs a `name` to read them from")
        if self.name is None and self.revision:
            raise ValueError("`revision` needs the `name` of a hub model")
        return self

    @property
    def pretrained(self) -> bool:
        return self.name is not None and self.weights != "random"


class SourceOptions(Options):
    """Where examples come from."""

    name: str | list[str] | None = None
    """A file, glob or folder, a list of them, a hub data set, or `builtin:python`."""
    subset: str | None = None
    """The configuration of a hub data set."""
    split: str | None = None
    """The split of a hub data set or a folder; `train` by default."""
    revision: str | None = None
    """The branch, tag or commit of a hub data set."""
    max_samples: PositiveInt | None = None
    """Use only this many examples from the start."""
    columns: dict[Column, str] = {}
    """The data's own names for columns, as in `{prompt: question, completion: answer}`."""
    text_unit: Literal["auto", "file", "paragraph", "line"] = "auto"
    """One example of a .txt file. `auto` is `file` under `concat` packing, else `line`."""
    encoding: str | None = None
    """The encoding of text files, such as `cp1252`. UTF-8, -16 and -32 are detected."""

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, encoding: str | None) -> str | None:
        try:
            name = encoding and codecs.lookup(encoding).name
        except LookupError:
            raise ValueError(f"{encoding!r} is no encoding that Python knows") from None
        return "utf-8-sig" if name == "utf-8" else name


class MixtureSource(SourceOptions):
    """One source of a mixture."""

    weight: PositiveFloat = 1.0
    """This source's share of the rows, relative to the others' weights."""


class DatasetOptions(SourceOptions):
    """The training data, and how it becomes rows."""

    mixture: list[MixtureSource] = []
    """Several sources instead of `name`, each with the keys above and a `weight`."""
    packing: Literal["concat", "whole", "none"] = "concat"
    """`concat`: end to end, cut into rows. `whole`: whole examples fitted in. `none`: one a row."""
    shuffle: bool = True
    """Order the rows anew each epoch. With `false` they come in file order."""
    overlong: Literal["truncate", "split", "drop", "error"] = "truncate"
    """What `whole` and `none` do with an example that is longer than a row."""
    cross_document: bool = False
    """Let packed examples attend to and predict each other."""
    chat_template: bool | str = True
    """`true`: the tokenizer's, if it has one. `false`: none. Or the path of a Jinja file."""
    chat_template_kwargs: dict[str, Any] = {}
    """Arguments for the template, such as `enable_thinking`. A record's own column overrides."""
    num_workers: NonNegativeInt = 1
    """Threads that read the rows of later steps ahead of time."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        fields = SourceOptions.model_fields
        given = [key for key, field in fields.items() if getattr(self, key) != field.default]
        if self.mixture and given:
            raise ValueError(f"with `mixture`, `{given[0]}` belongs in each of its items")
        if (given or self.mixture) and not all(source.name for source in self.sources):
            raise ValueError("`name` is required: a file, a hub data set or builtin:python")
        if self.packing == "concat" and self.overlong != "truncate":
            raise ValueError("`overlong` needs `packing: whole` or `none`; `concat` keeps it all")
        if self.packing == "none" and self.cross_document:
            raise ValueError("`cross_document` needs `packing: concat` or `whole`")
        if self.chat_template_kwargs and not self.chat_template:
            raise ValueError("`chat_template_kwargs` needs a `chat_template`")
        return self

    @property
    def is_given(self) -> bool:
        return bool(self.name or self.mixture)

    @property
    def sources(self) -> list[MixtureSource]:
        own = self.model_dump(include=set(SourceOptions.model_fields))
        return self.mixture or [MixtureSource(**own)]


class EvalOptions(Options):
    """Validation data: a held-out share, or another split or source."""

    holdout: Annotated[float, Field(gt=0, lt=1)] | None = None
    """Keep this share of the training examples, evenly spaced, for evaluation alone."""
    split: str | None = None
    """Evaluate on this split."""
    name: str | list[str] | None = None
    """Evaluate on this source, read with the training data's `columns`."""
    max_samples: PositiveInt | None = None
    """Evaluate on at most this many examples of each source."""
    interval: PositiveInt = 100
    """Steps between evaluations. There is one before the first step and one after the last."""

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if bool(self.holdout) == bool(self.split or self.name):
            raise ValueError("give either `holdout`, or `split` and/or `name`")
        return self


class TrainingOptions(Options):
    """The step, and what all optimizers share."""

    seq_length: PositiveInt = 2048
    """Inputs in a row."""
    global_batch_size: PositiveInt = 64
    """Rows in a step. It need not divide evenly among ranks or micro-batches."""
    micro_batch_size: PositiveInt = 2
    """At most this many rows in one forward pass."""
    total_steps: PositiveInt = 1000
    """The last step. Raise it to train on."""
    learning_rate: NonNegativeFloat = 3e-4
    """The peak learning rate."""
    lr_schedule: Literal["constant", "linear", "cosine", "wsd"] = "cosine"
    """How the rate falls after the warm-up. `wsd` holds it, then falls linearly."""
    warmup_steps: NonNegativeInt = 0
    """Steps over which the rate rises linearly to its peak."""
    final_lr_ratio: Annotated[float, Field(ge=0, le=1)] = 0.0
    """The share of the peak that the rate falls towards."""
    decay_fraction: Annotated[float, Field(gt=0, le=1)] = 0.2
    """The share of the steps in which `wsd` falls."""
    betas: tuple[Beta, Beta] = (0.9, 0.95)
    """AdamW's betas."""
    eps: PositiveFloat = 1e-8
    """AdamW's epsilon."""
    weight_decay: NonNegativeFloat = 0.1
    """Applied to parameters of two or more dimensions."""
    max_grad_norm: PositiveFloat | None = 1.0
    """Clip the global gradient norm to this; `null` does not clip."""
    precision: Literal["auto", "bf16", "fp32", "fp64"] = "auto"
    """`auto` is bf16 on a GPU that has it, else fp32. Under bf16, weights and sums stay in fp32."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` takes a GPU if there is one."""
    seed: int = 42
    """Decides random weights, the order of rows and dropout."""
    log_interval: PositiveInt = 10
    """Steps between lines on the console. metrics.jsonl has every step."""
    hang_timeout: PositiveFloat = 600
    """Seconds that a rank may wait in vain, in set-up, a step or a save, before the run ends."""
    max_skipped_steps: PositiveInt = 3
    """Stop after this many steps in a row whose loss or gradient is not finite."""

    @model_validator(mode="after")
    def _schedule_uses_its_options(self) -> Self:
        if self.lr_schedule == "constant" and self.final_lr_ratio:
            raise ValueError("`final_lr_ratio` needs an `lr_schedule` that falls")
        default = type(self).model_fields["decay_fraction"].default
        if self.lr_schedule != "wsd" and self.decay_fraction != default:
            raise ValueError("`decay_fraction` needs `lr_schedule: wsd`")
        return self


class CheckpointOptions(Options):
    """When and how checkpoints are written."""

    enabled: bool = True
    """With `false`, none is written."""
    interval: PositiveInt = 500
    """Steps between checkpoints. There is always one at the last step."""
    keep: PositiveInt = 3
    """How many of the newest to keep."""
    background: bool = True
    """Write while training goes on, from a copy in host memory."""
    writers: PositiveInt | None = None
    """At most this many ranks a machine write; the others hand their part to them."""


class WandbOptions(Options):
    """Weights & Biases."""

    project: str = "lightron"
    """The project."""
    entity: str | None = None
    """The team or user."""
    name: str | None = None
    """The run's name; by default that of `output_dir`."""
    mode: Literal["online", "offline"] | None = None
    """By default as `WANDB_MODE` says. Without a login the run is kept offline."""


class LoggingOptions(Options):
    """Where metrics go besides metrics.jsonl and loss.svg."""

    wandb: WandbOptions | None = None
    """Log to Weights & Biases. `true` takes the defaults."""
    tensorboard: bool = False
    """Write TensorBoard events to `output_dir/tensorboard`. Needs the `tensorboard` extra."""
    sample: str | None = None
    """When training ends, print how the model continues this text, or answers it."""

    @model_validator(mode="before")
    @classmethod
    def _wandb_switch(cls, values: Any) -> Any:
        if isinstance(values, dict) and isinstance(values.get("wandb"), bool):
            return {**values, "wandb": {} if values["wandb"] else None}
        return values


class Config(Options):
    """A run."""

    output_dir: Annotated[Path, AfterValidator(Path.expanduser)] = Path("runs/default")
    """The run's folder. Running a config again resumes from the newest checkpoint in it."""
    plugins: list[PluginChoice] = []
    """The stack, in order of application. `[]` is one process."""
    mesh_order: list[str] | None = None
    """The mesh's axes from the innermost (neighbouring ranks) out; by default in stack order."""
    model: ModelOptions
    dataset: DatasetOptions = DatasetOptions()
    objective: PluginChoice = PluginChoice.model_validate("next-token")
    """What is minimised: a name, or one name with its options."""
    optimizer: PluginChoice = PluginChoice.model_validate("adamw")
    """How the weights are updated: a name, or one name with its options."""
    eval: EvalOptions | None = None
    training: TrainingOptions = TrainingOptions()
    checkpoint: CheckpointOptions = CheckpointOptions()
    logging: LoggingOptions = LoggingOptions()

    @model_validator(mode="after")
    def _sample_has_a_checkpoint(self) -> Self:
        if self.logging.sample is not None and not self.checkpoint.enabled:
            raise ValueError("`logging.sample` reads the last checkpoint, so leave them enabled")
        return self

    def changed(self, **changes: Any) -> "Config":
        """A copy. A dict updates the keys of a section; anything else replaces the value."""
        values = self.model_dump()
        for key, change in changes.items():
            is_section = isinstance(change, dict) and key not in ("objective", "optimizer")
            values[key] = {**(values[key] or {}), **change} if is_section else change
        return Config.model_validate(values)
