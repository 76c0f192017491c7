"""The `lightron` command. Each command imports what it needs, so that --help answers at once."""

import difflib
import re
import shlex
import sys
from contextlib import redirect_stdout
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from lightron_core.errors import LightronError, error_line, printable
from lightron_core.remote import as_path
from lightron_core.report.streams import protect_streams
from lightron_core.run.launch import RankFailure, run_ranks, warm_up
from lightron_core.version import __version__

app = typer.Typer(
    help="Train language models on many devices, with exactly the result of one.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
ConfigPath = Annotated[str, typer.Argument(metavar="CONFIG", help="A YAML or JSON file.")]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[key.path=value]...", help="Changes to the config; values are YAML."),
]
Ranks = Annotated[
    int | None, typer.Option(min=1, help="Processes to start here; by default as the sizes ask.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Trust = Annotated[
    list[str] | None,
    typer.Option(metavar="FILE:CLASS", help="Let this plugin of the run edit the weights."),
]


class Precision(StrEnum):
    fp64 = "fp64"
    fp32 = "fp32"
    bf16 = "bf16"


class Kind(StrEnum):
    plugin = "plugin"
    family = "family"
    objective = "objective"
    optimizer = "optimizer"


class _TakesConfig(TyperCommand):
    """Explains overrides to whoever tries a config's key as a flag."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        known = [flag for each in self.get_params(ctx) for flag in each.opts if flag[0] == "-"]
        for flag in (word.partition("=")[0] for word in args if re.match(r"--\w", word)):
            if flag not in known:
                near = difflib.get_close_matches(flag, known, n=1, cutoff=0.8)
                usage = f"It is used as in `lightron {self.name} run.yaml training.seed=1`."
                advice = f"Did you mean {near[0]!r}?" if near else usage
                raise LightronError(f"{self.name} has no {flag}. {advice}")
        return super().parse_args(ctx, args)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"lightron {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    pass


def _say(text: str) -> None:
    from lightron_core.report.console import Console

    Console().say(text)


def _load(path: str, overrides: list[str] | None, as_json: bool = False) -> Any:
    from lightron_core.loading.configs import load_config

    with redirect_stdout(sys.stderr if as_json else sys.stdout):  # an original config is shown
        return load_config(path, overrides or [])


@app.command()
def init() -> None:
    """Print a config to start from."""
    print((Path(__file__).parent / "templates" / "starter.yaml").read_text(), end="")


@app.command(cls=_TakesConfig)
def prepare(
    path: ConfigPath,
    overrides: Overrides = None,
    rows: Annotated[int, typer.Option(min=0, help="Rows to show.")] = 3,
) -> None:
    """Tokenise the data, and show what will be learned."""
    config = _load(path, overrides)
    from lightron_core.cli.preview import prepare_and_show

    prepare_and_show(config, rows)


@app.command(cls=_TakesConfig)
def train(path: ConfigPath, overrides: Overrides = None, ranks: Ranks = None) -> None:
    """Train, or resume from the newest checkpoint."""
    protect_streams()
    config = _load(path, overrides)
    warm_up()
    from lightron_core.run import jobs

    raise typer.Exit(jobs.train(config, ranks))


@app.command("eval", cls=_TakesConfig)
def evaluate(
    path: ConfigPath, overrides: Overrides = None, ranks: Ranks = None, as_json: AsJson = False
) -> None:
    """Measure loss and perplexity. It takes the newest checkpoint, or else the first weights."""
    config = _load(path, overrides, as_json)
    warm_up()
    from lightron_core.report.console import evaluation_line
    from lightron_core.report.metrics import as_line
    from lightron_core.run import jobs

    line = jobs.evaluate(config, ranks)
    print(as_line(line).strip() if as_json else printable(evaluation_line(line)))


@app.command(cls=_TakesConfig)
def verify(
    path: ConfigPath,
    overrides: Overrides = None,
    ranks: Ranks = None,
    full: Annotated[
        bool, typer.Option("--full", help="Keep the model and the data whole.")
    ] = False,
    precision: Annotated[Precision, typer.Option(help="Of both sides.")] = Precision.fp64,
) -> None:
    """Compare the stack with one process. It exits with 1 if they differ."""
    config = _load(path, overrides)
    warm_up()
    from lightron_core.verifying import verdict

    result = verdict.verify(config, ranks, full=full, precision=precision.value)
    _say(str(result))
    raise typer.Exit(0 if result.equal else 1)


@app.command(cls=_TakesConfig)
def plan(
    path: ConfigPath,
    ranks: Annotated[int, typer.Option(min=1, max=1 << 20, help="The ranks to plan for.")],
    overrides: Overrides = None,
    memory: Annotated[str | None, typer.Option(help="Of one device, as in 80GiB.")] = None,
    machine: Annotated[str, typer.Option(help="A preset's name, or a YAML file.")] = "h100",
    search: Annotated[bool, typer.Option("--search", help="Rank the stacks that fit.")] = False,
    as_json: AsJson = False,
) -> None:
    """Work out memory, traffic and idle time. It needs no GPUs, ranks or weights."""
    config = _load(path, overrides, as_json)
    from lightron_core.plan.machines import load_machine

    described = load_machine(machine, memory)
    from lightron_core.cli.planning import show_plan, show_search

    show = show_search if search else show_plan
    show(config, ranks, described, as_json)


@app.command(cls=_TakesConfig)
def branch(
    checkpoint: Annotated[str, typer.Argument(help="A checkpoint, or a run for its newest.")],
    new_dir: Annotated[str, typer.Argument(help="A new or empty folder.")],
    overrides: Overrides = None,
) -> None:
    """Make a run that goes on from a checkpoint, with its optimizer and its place in the data."""
    from lightron_core.run import branching

    folder = as_path(new_dir)
    step = branching.branch(as_path(checkpoint), folder, overrides or ())
    config = shlex.quote(str(folder / branching.CONFIG))
    print(printable(f"{folder} goes on after step {step}. Next:\n  lightron train {config}"))


@app.command()
def compare(
    runs: Annotated[list[str], typer.Argument(help="The runs' folders.")],
    out: Annotated[Path, typer.Option(help="Where to draw their curves.")] = Path("compare.svg"),
) -> None:
    """Show how runs' configs differ, and draw their losses together."""
    from lightron_core.cli import comparing

    comparing.compare(runs, out)


@app.command()
def export(
    run_dir: Annotated[str, typer.Argument(help="A run's folder, or one checkpoint.")],
    out_dir: Annotated[str, typer.Argument(help="A new or empty folder.")],
    dtype: Annotated[str, typer.Option(help="float32, bfloat16, float16 or float64.")] = "float32",
    adapter: Annotated[
        bool, typer.Option("--adapter", help="Only the adapters, for peft.")
    ] = False,
    trust: Trust = None,
) -> None:
    """Write the newest checkpoint as a transformers folder."""
    from lightron_core.run.exporting import export_run

    notes = export_run(as_path(run_dir), as_path(out_dir), dtype, adapter, trust or ())
    _say("\n".join(notes))


@app.command()
def generate(
    model: Annotated[str, typer.Argument(help="A run, checkpoint, model folder or hub name.")],
    prompt: Annotated[str, typer.Argument(help="The text to continue, or the question.")],
    system: Annotated[str | None, typer.Option(help="A system prompt for the chat.")] = None,
    chat: Annotated[bool | None, typer.Option(help="By default, if there is a template.")] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="Stop after this many.")] = 200,
    temperature: Annotated[float, typer.Option(min=0, help="0 takes the likeliest token.")] = 0.0,
    seed: Annotated[int, typer.Option(help="Of the draws at a temperature above 0.")] = 0,
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="Let the model's own Python code run.")
    ] = False,
    trust: Trust = None,
) -> None:
    """Continue a text, or answer it through the chat template."""
    from lightron_core.run import generation

    text = generation.generate(
        model,
        prompt,
        system=system,
        trusted=trust or (),
        chat=chat,
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        seed=seed,
        trust_remote_code=trust_remote_code,
    )
    _say(text)


@app.command(cls=_TakesConfig)
def doctor(
    path: Annotated[str | None, typer.Argument(metavar="[CONFIG]", help="For its axes.")] = None,
    overrides: Overrides = None,
    ranks: Ranks = None,
) -> None:
    """Show versions, devices, kernels and bandwidths. It exits with 1 if a kernel fails."""
    warm_up()
    from lightron_core.run.doctor import examine, stand_in_config
    from lightron_core.run.preflight import default_ranks

    if ranks and not path:
        raise LightronError("--ranks: give a config too, whose axes are then measured.")
    config = _load(path, overrides) if path else stand_in_config()
    raise typer.Exit(max(run_ranks(examine, ranks or default_ranks(config), config)))


@app.command()
def plugins(as_json: AsJson = False) -> None:
    """List the installed plugins, families, objectives and optimizers."""
    from lightron_core.cli.listing import show_plugins

    show_plugins(as_json)


@app.command()
def new_plugin(
    name: Annotated[str, typer.Argument(help="As configs will name it, such as my-plugin.")],
    kind: Annotated[Kind, typer.Option(help="What it will be.")] = Kind.plugin,
) -> None:
    """Write an installable plugin package, with tests."""
    from lightron_core.cli.scaffold import write_plugin

    folder = write_plugin(name, Path(), kind.value)
    print(f"Wrote {folder}/. Next:\n  pip install -e '{folder}[test]'")
    print(f"  pytest {folder}    # tries it with every bundled plugin, which takes a few minutes")


def main() -> None:
    try:
        app()
    except (LightronError, RankFailure) as error:
        print(error_line(str(error)), file=sys.stderr)
        sys.exit(error.status if isinstance(error, RankFailure) else 2)
