"""What the fork server imports once, so that the ranks forked from it start at once."""

import gc
import importlib

from lightron_core.engine.stack import PLUGINS
from lightron_core.torch_private import COMPILER_MODULE

for name in (
    COMPILER_MODULE,
    "torch.distributed.fsdp",
    "transformers.modeling_rope_utils",
    "transformers.generation.configuration_utils",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.llama.configuration_llama",
    "lightron_core.api.data",
    "lightron_core.api.family",
    "lightron_core.api.kernels",
    "lightron_core.api.learning",
    "lightron_core.api.parallel",
    "lightron_core.api.tools",
    "lightron_core.testing",
):
    importlib.import_module(name)

PLUGINS.installed()  # it reads all entry points, and remembers them
gc.freeze()  # or each rank's collector would walk, and so copy, all of it
