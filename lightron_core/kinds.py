"""Every kind of component. `lightron plugins` lists these, and `new-plugin` begins any of them."""

from typing import Any

from lightron_core.cli.command import COMMANDS
from lightron_core.data.form import FORMS
from lightron_core.data.source import SOURCES
from lightron_core.engine.optimizer import OPTIMIZERS
from lightron_core.engine.registry import Registry
from lightron_core.engine.stack import PLUGINS
from lightron_core.loading.configs import FORMATS
from lightron_core.model.family import FAMILIES
from lightron_core.model.kernels import KERNELS
from lightron_core.model.objective import OBJECTIVES
from lightron_core.run.reporters import REPORTERS
from lightron_core.run.samplers import SAMPLERS
from lightron_core.run.tasks import TASKS

KINDS: dict[str, Registry[Any]] = {
    registry.noun: registry
    for registry in (
        PLUGINS,
        FAMILIES,
        OBJECTIVES,
        OPTIMIZERS,
        SOURCES,
        FORMS,
        KERNELS,
        SAMPLERS,
        TASKS,
        REPORTERS,
        FORMATS,
        COMMANDS,
    )
}
"""Each kind's registry, by its noun."""
