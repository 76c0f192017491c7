"""Where a step goes: compute, waiting on each axis, bytes for each purpose, data and optimizer.

The first rank's timings go into metrics.jsonl under `trace`, and a summary to the console. Ranks
write timelines to output_dir/trace/, which ui.perfetto.dev opens. On a GPU the device is
synchronised at the borders of a phase, and a wait is timed by events on the stream. What
FSDP2 does on streams of its own runs beside compute, and does not count as waiting.
"""

import json
import time
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import torch
from pydantic import Field, NonNegativeInt

from lightron_core.api import Options, event
from lightron_core.api.parallel import Context, Handle, Plugin, Request, Step, Trait, hookimpl


class TraceOptions(Options):
    timeline_steps: NonNegativeInt = 5
    """The timeline covers this many steps after a launch's first. Then a summary is shown."""
    ranks: list[NonNegativeInt] | None = Field(None, min_length=1)
    """The ranks that write a timeline; by default the first eight."""


class Trace(Plugin):
    """Report where each step's time and traffic go, and write a timeline for Perfetto."""

    options_model = TraceOptions
    options: TraceOptions
    allows_deferred_loss = True
    does = (Trait.ONLY_WATCHES,)
    handles_shared_prompts = True

    @hookimpl
    def wrap_model(self, ctx: Context) -> None:
        if absent := [rank for rank in self.options.ranks or () if rank >= ctx.mesh.size]:
            raise self.error(f"ranks: there is no rank {absent[0]} among {ctx.mesh.size}.")
        self._ctx = ctx
        self._steps = 0
        self._events: list[dict[str, Any]] = []
        self._waits: list[tuple[str, str, float, Callable[[], float]]] = []
        self._bytes: Counter[tuple[str, str]] = Counter()

    @hookimpl(wrapper=True)
    def communicate(self, request: Request) -> Generator[None, Handle, Handle]:
        self._bytes[request.group.name, request.purpose] += request.bytes_sent
        with self._waiting(request):  # some transports do all their work in this call
            handle = yield

        def finish() -> None:
            with self._waiting(request):
                handle.wait()

        return Handle(finish)

    @hookimpl(wrapper=True, tryfirst=True)
    def schedule_step(self, step: Step) -> Generator[None, bool, bool]:
        if step.training:
            self._marks = [step.started, self._now()]
        done = yield
        if not step.training:
            self._waits = []
            self._bytes = Counter()
        return done

    @event(tryfirst=True)
    def before_update(self) -> None:
        self._marks.append(self._now())

    @event(tryfirst=True)
    def after_update(self, step: Step) -> None:
        self._report(step, [*self._marks, self._now()])

    def _now(self) -> float:
        if self._ctx.device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    @contextmanager
    def _waiting(self, request: Request) -> Iterator[None]:
        start = time.perf_counter()
        names = request.describe(), request.group.name
        on_gpu = self._ctx.device.type == "cuda"
        if on_gpu and torch.cuda.current_stream() != torch.cuda.default_stream():
            yield
        elif on_gpu:
            before, after = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            before.record()
            yield
            after.record()
            self._waits.append((*names, start, lambda: before.elapsed_time(after) / 1e3))
        else:
            yield
            seconds = time.perf_counter() - start
            self._waits.append((*names, start, lambda: seconds))

    def _report(self, step: Step, marks: list[float]) -> None:
        phases = dict(zip(("data", "compute", "optimizer"), pairwise(marks), strict=True))
        seconds = {name: end - start for name, (start, end) in phases.items()}
        waiting: dict[str, float] = {}
        spans = [(name, start, end - start) for name, (start, end) in phases.items()]
        for name, axis, start, duration in self._waits:
            length = duration()
            spans.append((name, start, length))
            waiting[axis] = waiting.get(axis, 0) + length
            for phase, (begin, end) in phases.items():
                if begin <= start < end:
                    seconds[phase] -= length
        by_axis: Counter[str] = Counter()
        by_purpose: Counter[str] = Counter()
        for (axis, purpose), count in self._bytes.items():
            by_axis[axis] += count
            by_purpose[purpose] += count
        step.metrics["trace"] = seconds | {
            "waiting": waiting,
            "bytes_by_axis": dict(by_axis),
            "bytes_by_purpose": dict(by_purpose),
        }
        self._waits = []
        self._bytes = Counter()
        self._steps += 1
        self._extend_timeline(step, spans)

    def _extend_timeline(self, step: Step, spans: list[tuple[str, float, float]]) -> None:
        rank, config = self._ctx.mesh.rank, self._ctx.config
        last = min(
            self.options.timeline_steps + 1, self._steps + config.training.total_steps - step.number
        )
        if self._steps == last:
            step.notes.append(_summary(step))
        if rank not in (self.options.ranks or range(8)) or not min(2, last) <= self._steps <= last:
            return
        shift = time.time() - time.perf_counter()  # the wall clock lines the ranks up
        self._events += [
            {
                "name": name,
                "ph": "X",
                "pid": rank,
                "tid": 0,
                "ts": (start + shift) * 1e6,
                "dur": length * 1e6,
            }
            for name, start, length in spans
        ]
        path = config.output_dir / "trace" / f"rank-{rank}.json"
        if self.options.timeline_steps:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(json.dumps({"traceEvents": self._events}).encode())


def _summary(step: Step) -> str:
    trace = step.metrics["trace"]
    times = {name: trace[name] for name in ("data", "compute", "optimizer")}
    times |= {f"waiting on {axis}": seconds for axis, seconds in trace["waiting"].items()}
    spent = ", ".join(f"{name} {seconds * 1e3:.0f} ms" for name, seconds in times.items())
    sent = ", ".join(f"{name} {n / 2**20:.1f} MiB" for name, n in trace["bytes_by_purpose"].items())
    return f"trace of step {step.number}: {spent}; sent: {sent or 'nothing'}"
