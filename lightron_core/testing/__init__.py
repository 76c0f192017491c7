"""For tests of plugins: real ranks from an ordinary test function, and a conformance check."""

from lightron_core.commands import Verdict, verify
from lightron_core.run.jobs import evaluate
from lightron_core.run.jobs import run_training as train
from lightron_core.run.launch import RankFailure, run_ranks
from lightron_core.run.world import World
from lightron_core.testing.answering import check_sampler, check_task
from lightron_core.testing.components import (
    check_command,
    check_form,
    check_format,
    check_kernel,
    check_reporter,
    check_source,
)
from lightron_core.testing.conformance import (
    assert_equal_to_one_process,
    check_family,
    check_objective,
    check_optimizer,
    check_plugin,
)
from lightron_core.testing.tiny import make_trainer, tiny_config

__all__ = [
    "RankFailure",
    "Verdict",
    "World",
    "assert_equal_to_one_process",
    "check_command",
    "check_family",
    "check_form",
    "check_format",
    "check_kernel",
    "check_objective",
    "check_optimizer",
    "check_plugin",
    "check_reporter",
    "check_sampler",
    "check_source",
    "check_task",
    "evaluate",
    "make_trainer",
    "run_ranks",
    "tiny_config",
    "train",
    "verify",
]
