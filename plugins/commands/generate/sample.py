"""The reporter behind `logging.sample`."""

from lightron_core.api import Options, event
from lightron_core.api.tools import Reporter, Run
from lightron_plugins.commands.generate.generation import generate


class SampleOptions(Options):
    prompt: str
    """The text to continue or, after training on answers, the question."""


class Sample(Reporter):
    """When training ends, print what the newest checkpoint makes of a prompt."""

    options_model = SampleOptions

    @event
    def run_started(self, run: Run) -> None:
        if not run.config.checkpoint.enabled:
            raise self.error("it reads the last checkpoint, so leave them enabled.")
        if not run.has_tokenizer:
            raise self.error(
                "a run on token ids has no tokenizer to read it with. Name one in model.tokenizer."
            )

    @event
    def training_finished(self, run: Run) -> None:
        config, prompt = run.config, self.options.prompt
        text = generate(
            str(config.output_dir),
            prompt,
            chat=None if run.has_prompts else False,
            temperature=0.7,
            trust_remote_code=config.model.trust_remote_code,
            trusted=[choice.name for choice in config.plugins],
        )
        between = "\n" if run.has_prompts else ""
        run.console.say("\nA sample of the model's text:\n\n", prompt, between, text)
