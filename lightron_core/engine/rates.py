"""The learning rate of each step."""

import math

from lightron_core.config.training import TrainingOptions


def learning_rate(options: TrainingOptions, step: int) -> float:
    """The rate of `step`, counted from 1. Neither the first step nor the last is wasted at 0."""
    if step <= options.warmup_steps:
        return options.learning_rate * step / options.warmup_steps
    start = options.warmup_steps
    if options.lr_schedule == "wsd":
        start = max(start, round(options.total_steps * (1 - options.decay_fraction)))
    progress = min(1, max(0, step - 1 - start) / max(1, options.total_steps - start))
    match options.lr_schedule:
        case "constant":
            return options.learning_rate
        case "cosine":
            height = (1 + math.cos(math.pi * progress)) / 2
        case _:
            height = 1 - progress
    return options.learning_rate * (options.final_lr_ratio + (1 - options.final_lr_ratio) * height)
