"""The core runner: torchrun [its flags] -m lightron_core --config CONFIG [key.path=value ...]"""

import argparse
import sys

from lightron_core.config import Config
from lightron_core.config.training import TrainingOptions
from lightron_core.errors import LightronError, error_line
from lightron_core.loading.configs import load_config
from lightron_core.released import examine_with_doctor
from lightron_core.streams import protect_streams


def main() -> int:
    parser = argparse.ArgumentParser("python -m lightron_core", description=__doc__)
    parser.add_argument("--config", required=True, help="a YAML or JSON file")
    parser.add_argument("--doctor", action="store_true", help="as `lightron doctor`; do not train")
    parser.add_argument("overrides", nargs="*", metavar="key.path=value")
    arguments = parser.parse_intermixed_args()
    protect_streams()

    from lightron_core.run.launch import run_guarded
    from lightron_core.run.loop import train
    from lightron_core.run.world import World, torchrun_store, world_of

    config: Config | LightronError
    try:
        config = load_config(arguments.config, arguments.overrides)
    except LightronError as mistake:
        config = mistake

    def work(world: World) -> int:
        if isinstance(config, LightronError):  # raised once the ranks can talk, to be shown once
            raise config
        return (examine_with_doctor if arguments.doctor else train)(world, config)

    training = config.training if isinstance(config, Config) else TrainingOptions()
    try:
        store = torchrun_store(training.hang_timeout)
    except LightronError as error:
        print(error_line(str(error)), file=sys.stderr)
        return 1
    return int(run_guarded(world_of(store, quiet=False), work))


if __name__ == "__main__":
    sys.exit(main())
