"""For tests of plugins: real ranks from an ordinary test function, and a conformance check."""

from lightron_core.run.jobs import evaluate, train
from lightron_core.run.launch import RankFailure, run_ranks
from lightron_core.run.world import World
from lightron_core.testing.conformance import (
    assert_equal_to_one_process,
    check_family,
    check_objective,
    check_optimizer,
    check_plugin,
)
from lightron_core.testing.tiny import make_trainer, tiny_config
from lightron_core.verifying.verdict import Verdict, verify

__all__ = [
    "RankFailure",
    "Verdict",
    "World",
    "assert_equal_to_one_process",
    "check_family",
    "check_objective",
    "check_optimizer",
    "check_plugin",
    "evaluate",
    "make_trainer",
    "run_ranks",
    "tiny_config",
    "train",
    "verify",
]
