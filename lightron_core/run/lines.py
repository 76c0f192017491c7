"""The lines of metrics.jsonl."""

import math
import time
from typing import Any

from lightron_core.engine.step import Step, Totals
from lightron_core.engine.trainer import Trainer
from lightron_core.model.base import Model
from lightron_core.model.objective import Objective
from lightron_core.run.machine import peak_memory


def objective_metrics(trainer: Trainer[Model], step: Step, totals: Totals) -> dict[str, Any]:
    names = trainer.model.objective.metrics
    count = max(step.count, 1)
    metrics = {name: float(totals.statistics[name]) / count for name in names}
    return metrics | ({"aux_loss": totals.aux_loss} if totals.aux_loss else {})


def step_metrics(trainer: Trainer[Model], step: Step, totals: Totals) -> dict[str, Any]:
    seconds = time.perf_counter() - step.started
    line: dict[str, Any] = {
        "step": step.number,
        "loss": totals.loss,
        "grad_norm": totals.grad_norm,
        "lr": step.learning_rate,
        "tokens": step.targets,
        "step_time": seconds,
        "tokens_per_second": step.inputs / seconds,
        "peak_memory": peak_memory(trainer.ctx.device),
    }
    line |= objective_metrics(trainer, step, totals)
    counts = totals.statistics["expert_counts"]
    if len(counts := counts[counts.sum(1) > 0]):
        shares = counts / counts.sum(1, keepdim=True)
        line["aux_loss"] = totals.aux_loss
        line["expert_load"] = shares.mean(0).tolist()
        line["expert_imbalance"] = float(shares.max()) * shares.shape[1]
    if step.shared:
        line["shared_tokens"] = step.shared
    if step.is_skipped:
        line["skipped"] = True
    return line | step.metrics


def evaluation_metrics(
    objective: Objective, by_source: dict[str, list[tuple[int, int, Totals]]]
) -> dict[str, Any]:
    """From each part's targets, its count of targets or examples, and its totals."""
    parts = [part for each in by_source.values() for part in each]
    count = max(1, sum(own for _, own, _ in parts))
    loss = _mean_loss(parts)
    line = {"eval_loss": loss, "eval_tokens": sum(targets for targets, _, _ in parts)}
    if objective.is_cross_entropy:
        line["eval_perplexity"] = math.inf if loss > 700 else math.exp(loss)
    for name in objective.metrics:
        line[f"eval_{name}"] = sum(float(totals.statistics[name]) for *_, totals in parts) / count
    if len(by_source) > 1:
        line |= {f"eval_loss/{name}": _mean_loss(own) for name, own in by_source.items()}
    return line


def _mean_loss(parts: list[tuple[int, int, Totals]]) -> float:
    total = sum(totals.loss * count for _, count, totals in parts)
    return total / max(1, sum(count for _, count, _ in parts))
