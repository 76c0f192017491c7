"""For the author of a sampler or a task. docs/components.md explains it."""

from lightron_core.data.prompts import Prompt, PromptReader, prompt_in
from lightron_core.engine.mesh import stable_seed
from lightron_core.run.machine import free_memory
from lightron_core.run.reading import DataFailure
from lightron_core.run.samplers import (
    OWN_SAMPLER,
    SAMPLERS,
    Answer,
    Groups,
    Query,
    Sampler,
    SamplingOptions,
)
from lightron_core.run.tasks import Task, TaskSetting, rollouts_of

__all__ = [
    "OWN_SAMPLER",
    "SAMPLERS",
    "Answer",
    "DataFailure",
    "Groups",
    "Prompt",
    "PromptReader",
    "Query",
    "Sampler",
    "SamplingOptions",
    "Task",
    "TaskSetting",
    "free_memory",
    "prompt_in",
    "rollouts_of",
    "stable_seed",
]
