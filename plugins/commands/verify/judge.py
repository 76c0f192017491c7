"""Records one process, and holds stacks to that record."""

import math
import re

from lightron_core import Config
from lightron_core.api.parallel import Trait
from lightron_core.api.tools import RankFailure, Stack, changes_model, run_ranks
from lightron_plugins.commands.verify.trajectory import (
    FIRST_WEIGHTS,
    Difference,
    Trial,
    compare,
    record,
)

TOLERANCES = {"fp64": 1e-9, "fp32": 2e-4, "bf16": 2**-7}
_MARGIN = 4  # how many times one process's own rounding a stack may show in bf16


class Judge:
    """In bf16 the record is made in fp64, and one process in bf16 sets the tolerances."""

    def __init__(self, config: Config, trial: Trial) -> None:
        stack = Stack(config.plugins)
        precision = config.training.precision
        self._trial = trial
        self._least = TOLERANCES[precision]
        self.part_of_the_model = [plugin.name for plugin in stack.plugins if changes_model(plugin)]
        alone = config.changed(plugins=stack.choices(changes_model), mesh_order=None)
        exact = alone.changed(training={"precision": "fp64"}) if precision == "bf16" else alone
        [self.record] = run_ranks(record, 1, exact, trial)
        self.tolerances: dict[str, float] = {}
        if exact is not alone:
            for each in run_ranks(compare, 1, alone, trial, self.record)[0]:
                self.tolerances[_kind(each)] = max(self._tolerance(each), _MARGIN * each.error)

    def _tolerance(self, difference: Difference) -> float:
        return self.tolerances.get(_kind(difference), self._least)

    def run(self, config: Config, ranks: int) -> tuple[dict[str, float], str | None]:
        """The largest error at each stage, and what is wrong, if anything."""
        try:
            results = run_ranks(compare, ranks, config, self._trial, self.record)
        except RankFailure as failure:
            if failure.status == 130:
                raise
            return {}, f"it does not run: {failure}"
        found: list[Difference] = sorted(difference for each in results for difference in each)
        largest = _largest(found)
        stack = Stack(config.plugins)
        is_rounded = any(Trait.ROUNDS_FORWARD in plugin.does for plugin in stack.plugins)
        still_exact = [FIRST_WEIGHTS] if is_rounded else [FIRST_WEIGHTS, "loss of step 1"]
        if missing := self.record.scales.keys() - {(each.stage, each.tensor) for each in found}:
            return largest, "no rank has the {} of {}.".format(*min(missing))
        for each in found:
            if each.cause:
                return largest, f"{each.cause}."
            counts = not stack.inexact or each.stage in still_exact
            if each.error == math.inf or (counts and each.error > self._tolerance(each)):
                what = f"{each.tensor} ({each.stage})" if each.tensor else f"the {each.stage}"
                where = f"on rank {each.rank}, by {each.error:.1e} of its size"
                return largest, f"the first to differ is {what} {where}."
        return largest, None


def _kind(difference: Difference) -> str:
    """The same in all steps and layers, since a single one may round luckily."""
    return re.sub(r"\d", "", f"{difference.stage} {difference.tensor}")


def _largest(differences: list[Difference]) -> dict[str, float]:
    largest: dict[str, float] = {}
    for each in differences:
        largest[each.stage] = max(largest.get(each.stage, 0.0), each.error)
    return largest
