"""Lightron, for programs that train. Authors of plugins import from `lightron_core.api`.

Names load at first use, so that the command line starts without torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from lightron_core import released
from lightron_core.errors import LightronError as LightronError
from lightron_core.version import API_VERSION as API_VERSION
from lightron_core.version import __version__ as __version__

_MODULE_OF = {
    **dict.fromkeys(["Config", "parse_config"], "config"),
    "load_config": "loading.configs",
    "Engine": "run.engine",
    **dict.fromkeys(["train", "Trained", "evaluate", "export", "verify"], "commands"),
}

if TYPE_CHECKING:
    from lightron_core.api import *  # noqa: F403
    from lightron_core.api.family import *  # noqa: F403
    from lightron_core.api.kernels import *  # noqa: F403
    from lightron_core.api.learning import *  # noqa: F403
    from lightron_core.api.parallel import *  # noqa: F403
    from lightron_core.commands import *  # noqa: F403
    from lightron_core.config import *  # noqa: F403
    from lightron_core.loading.configs import load_config as load_config
    from lightron_core.released import compile_layer as compile_layer
    from lightron_core.run.engine import Engine as Engine
else:
    __all__ = ["LightronError", *_MODULE_OF, *released.FLAT_NAMES]

    def __getattr__(name: str) -> Any:
        if name in _MODULE_OF:
            return getattr(importlib.import_module(f"{__name__}.{_MODULE_OF[name]}"), name)
        if name in released.FLAT_NAMES:
            return released.flat_name(name)
        raise AttributeError(f"lightron_core has no {name!r} in its public API")
