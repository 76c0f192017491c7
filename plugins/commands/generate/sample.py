"""The task behind `logging.sample`."""

from lightron_core import Config
from lightron_core.api import Options
from lightron_core.api.learning import make_objective
from lightron_core.api.sampling import Task, TaskSetting


class SampleOptions(Options):
    prompt: str
    """The text to continue or, after training on answers, the question."""


class Sample(Task):
    """When training ends, print what the model makes of a prompt."""

    options_model = SampleOptions

    def check(self, config: Config) -> None:
        if (objective := make_objective(config.objective)).head_labels:
            raise self.error(f"under {objective.name} the model writes no text.")

    def set_up(self, setting: TaskSetting) -> None:
        super().set_up(setting)
        if not setting.prompts.tokenizer:
            raise self.error(
                "a run on token ids has no tokenizer to read it with. Name one in model.tokenizer."
            )

    def finish(self) -> None:
        setting, prompt = self.setting, self.options.prompt
        assert setting.prompts.tokenizer
        record = {"prompt" if setting.has_prompts else "text": prompt}
        record = record if prompt.strip() else {"input_ids": setting.prompts.tokenizer.end_ids}
        [[answer]] = setting.engine.sample([record], max_new_tokens=200, temperature=0.7)
        between = "\n" if setting.has_prompts else ""
        setting.world.console.say(
            "\nA sample of the model's text:\n\n", prompt, between, answer.text
        )
