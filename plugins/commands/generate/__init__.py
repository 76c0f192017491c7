"""`lightron generate`."""

from typing import Annotated

import typer

from lightron_core.api import Console, read_yaml
from lightron_core.api.commands import Command, Ranks, warm_up
from lightron_plugins.commands.export import Trust


class Generate(Command):
    """Continue a text, or answer it through the chat template."""

    def run(
        self,
        model: Annotated[str, typer.Argument(help="A run, checkpoint, model folder or hub name.")],
        prompt: Annotated[str, typer.Argument(help="The text to continue, or the question.")],
        system: Annotated[str | None, typer.Option(help="A system prompt for the chat.")] = None,
        chat: Annotated[bool | None, typer.Option(help="By default, if it has a template.")] = None,
        max_new_tokens: Annotated[int, typer.Option(min=1, help="Stop after this many.")] = 200,
        temperature: Annotated[float, typer.Option(min=0, help="0 takes the likeliest.")] = 0.0,
        top_k: Annotated[int | None, typer.Option(min=1, help="Draw among this many.")] = None,
        top_p: Annotated[float | None, typer.Option(help="Draw within this probability.")] = None,
        seed: Annotated[int, typer.Option(help="Of the draws at a temperature above 0.")] = 0,
        trust_remote_code: Annotated[
            bool, typer.Option("--trust-remote-code", help="Let the model's own Python code run.")
        ] = False,
        trust: Trust = None,
        plugins: Annotated[str, typer.Option(help="A stack to split it by, as in '[tp]'.")] = "[]",
        ranks: Ranks = None,
        image: Annotated[
            list[str] | None, typer.Option(help="A picture's file or URL; repeatable.")
        ] = None,
    ) -> None:
        warm_up()
        from lightron_plugins.commands.generate.generation import as_record, config_for, generate

        stack = read_yaml(plugins, "--plugins").value
        stack = stack if isinstance(stack, list) else [stack]
        config = config_for(model, stack, trust_remote_code, trust or (), bool(image))
        how = {"max_new_tokens": max_new_tokens, "temperature": temperature, "seed": seed}
        record = as_record(config.model, prompt, chat, system, image or [])
        Console().say(generate(config, ranks, record, how | {"top_k": top_k, "top_p": top_p}))
