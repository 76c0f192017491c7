"""Adapters that keep programs and plugins for the released API working. New code needs none of it.

The core's classes inherit the `Released` ones, and so keep their members. This module imports the
rest of the core only when it is called. docs/migrating.md says what takes each adapter's place.
"""

import importlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, ClassVar

import pluggy

_NAMES_BY_MODULE = {
    "api": "Options suggest import_object",
    "api.parallel": """
        Plugin hookimpl Trait AxisOptions Context Layout Axis TOKENS Mesh even_share Group
        Request Handle InFlight copy_to all_reduce all_gather reduce_scatter all_to_all
        redistribute start_copy_to start_all_reduce start_all_gather start_reduce_scatter
        start_all_to_all overlapped send_shapes receive_shapes broadcast_value Ledger Entry Box
        Role GradientSum name_matches Step Backward Chunk Batch Places Export LazyTensor
    """,
    "api.family": """
        Family Spec read_spec Unsupported Naming Join Model Decoder Layer Attention Attend Mlp
        MixtureOfExperts Experts ExpertGroups read_counts Embedding Head Linear RmsNorm Rotary
        rotate activate hidden_norm Region TokenMixer Recurrence declare Init at_least_fp32 Mask
        attend attend_forward attend_backward blank_result merge_result merge_sinks
        sinks_gradient
    """,
    "api.learning": """
        Objective Prediction Terms Column SecondModel Vocabulary SIDE Optimizer Update
        WholeMatrices
    """,
    "api.kernels": "Operation Kernel fused",
    "released": "compile_layer",
}
FLAT_NAMES = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names.split()}
"""What `lightron_core` itself offered, each with the module that has it."""

_event = pluggy.HookimplMarker("lightron_event")


def _core(module: str) -> Any:
    return importlib.import_module(f"lightron_core.{module}")


def flat_name(name: str) -> Any:
    return getattr(_core(FLAT_NAMES[name]), name)


def compile_layer(layer: Any, backend: str) -> None:
    """What the plugin `compile` does to each layer."""
    _core("engine.stack").PLUGINS.find("compile").component.compile_layer(layer, backend)


def examine_with_doctor(world: Any, config: Any) -> int:
    """The core runner's `--doctor`."""
    return int(_core("cli.command").COMMANDS.find("doctor").component.examine(world, config))


def _of_activity(name: str) -> Any:
    return property(
        lambda ctx: getattr(ctx.activity, name),
        lambda ctx, value: setattr(ctx.activity, name, value),
    )


class ReleasedContext:
    """Plugins wrote their summary into it, and appended their listeners to its lists."""

    waiting_in, awaits_device = _of_activity("waiting_in"), _of_activity("awaits_device")
    last_started, progress = _of_activity("last_started"), _of_activity("progress")
    stop_reason = _of_activity("stop_reason")

    def __init__(self) -> None:
        self.facts: dict[str, float | str] = {}
        self.warnings: list[str] = []
        self.work_factor = 1.0
        self.idle_share = 0.0
        self.after_evaluation: list[Callable[[dict[str, Any]], None]] = []
        self.before_save: list[Callable[[int], None]] = []
        self.changed_by: dict[str, set[Any]] = {}
        """The modules that each plugin has changed, since it may not have called `claim`."""


def posted_summary(ctx: ReleasedContext) -> tuple[Any, ...]:
    """The fields of a `Summary`."""
    return ctx.facts, ctx.warnings, ctx.work_factor, ctx.idle_share


@contextmanager
def noting_changes(ctx: ReleasedContext, model: Any, plugin: str) -> Iterator[None]:
    count_hooks = _core("torch_private").count_forward_hooks

    def state(module: Any) -> tuple[object, ...]:
        seams = map(vars(module).get, ("forward", "compute", "kernel", "exchange"))
        return *seams, count_hooks(module)

    before = {module: state(module) for module in model.modules()}
    yield
    ctx.changed_by[plugin] = {each for each in model.modules() if before.get(each) != state(each)}


def in_extras(name: str) -> Any:
    """An attribute of a `Batch` that was a key of its `extras`."""
    return property(
        lambda batch: batch.extras.get(name),
        lambda batch, value: batch.extras.update({name: value}),
    )


class HasStatistics:
    """Each of `statistics` can also be read as an attribute."""

    statistics: dict[str, Any]

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("statistics", ()):
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")
        return self.statistics[name]


class ReleasedStep(HasStatistics):
    """Plugins appended their listeners to its lists."""

    def __init__(self) -> None:
        self.before_backward: list[Callable[[Any], None]] = []
        self.after_backward: list[Callable[[Any], None]] = []
        self.gradients_final: list[Callable[[Any], None]] = []
        self.before_update: list[Callable[[], None]] = []
        self.after_update: list[Callable[[], None]] = []


def _call(listeners: list[Any], *arguments: Any) -> None:
    for listener in listeners:
        listener(*arguments)


class CallbackLists:
    """Passes each event on to the list of that name."""

    @_event
    def before_backward(self, step: ReleasedStep, backward: Any) -> None:
        _call(step.before_backward, backward)

    @_event
    def after_backward(self, step: ReleasedStep, backward: Any) -> None:
        _call(step.after_backward, backward)

    @_event
    def gradients_final(self, step: ReleasedStep, entries: Any) -> None:
        _call(step.gradients_final, entries)

    @_event
    def before_update(self, step: ReleasedStep) -> None:
        _call(step.before_update)

    @_event
    def after_update(self, step: ReleasedStep) -> None:
        _call(step.after_update)

    @_event
    def after_evaluation(self, ctx: ReleasedContext, line: Any) -> None:
        _call(ctx.after_evaluation, line)

    @_event
    def before_save(self, ctx: ReleasedContext, number: int) -> None:
        _call(ctx.before_save, number)


class _CallsEach(list[Callable[[Any], None]]):
    __hash__ = object.__hash__  # type: ignore[assignment]
    __eq__ = object.__eq__  # pluggy looks for it among its listeners

    @_event
    def before_passes(self, step: Any) -> None:
        _call(self, step)


class ReleasedStack:
    def after_each_wrap(self: Any, action: Callable[[], None]) -> None:
        @contextmanager
        def followed(plugin: str) -> Iterator[None]:
            yield
            action()

        self.around_each_wrap(followed)


class ReleasedTrainer:
    @cached_property
    def before_passes(self: Any) -> list[Callable[[Any], None]]:
        self.stack.listen(listeners := _CallsEach())
        return listeners

    def sum_figures(self: Any, step: Any, stop: bool) -> Any:
        return self.sum_totals(step, stop)

    def run_passes(self: Any, step: Any) -> None:
        """A step's passes and sums, for a program that goes on to `totals` and `update`."""
        self.compute(step)
        if step.training:
            self.ctx.stack.events.before_update(ctx=self.ctx, step=step)


class ReleasedModel:
    @property
    def is_asked(self: Any) -> bool:
        return bool(self.is_predicting)

    def asked(self: Any, question: Any) -> Any:
        return self.predicting(question)


def overrides(instance: Any, base: type, method: str) -> bool:
    return getattr(getattr(instance, method), "__func__", None) is not getattr(base, method)


class ReleasedHead:
    def score(self: Any, logits: Any, targets: Any, size: int, grad: bool) -> tuple[Any, Any]:
        """The loss of at most `size` tokens and, with `grad`, its gradient. Overwrites `logits`."""
        scale = logits.new_ones((), dtype=_core("model.precision").at_least_fp32(logits.dtype))
        return self.score_scaled(logits, targets, size, scale if grad else None)


def score_by(head: Any, logits: Any, targets: Any, size: int, scale: Any) -> tuple[Any, Any]:
    """The head's `score_scaled`, unless it has a `score` of its own."""
    if not overrides(head, ReleasedHead, "score"):
        return head.score_scaled(logits, targets, size, scale)
    loss, gradient = head.score(logits, targets, size, scale is not None)
    return loss, None if gradient is None else gradient.mul_(scale)


class _ByPairs:
    def __init__(self, usual: Any, if_pairs: Any) -> None:
        self._values = usual, if_pairs

    def __get__(self, objective: Any, kind: Any) -> Any:
        return self._values[bool(objective.pairs) if objective else kind.pairs is True]


def by_pairs(usual: Any, if_pairs: Any) -> Any:
    """The default of an objective's attribute that `pairs` stood for."""
    return _ByPairs(usual, if_pairs)


class ReleasedObjective:
    pairs: ClassVar[bool] = False

    def __init_subclass__(cls: Any, **named: Any) -> None:
        super().__init_subclass__(**named)
        if vars(cls).get("documents_per_example") == 2:
            cls.pairs = True


class ReleasedPrediction:
    @property
    def opens_pair(self: Any) -> Any:
        return self.opens_example
