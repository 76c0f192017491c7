"""From a program's prompts to a sampler's queries, and from its answers to their text."""

from collections.abc import Sequence

from lightron_core.data.prompts import Prompt, PromptReader
from lightron_core.engine.mesh import stable_seed
from lightron_core.errors import error_at
from lightron_core.run.samplers import Groups, Query, Sampler, SamplingOptions


def answers_to(
    prompts: Sequence[Prompt],
    count: int,
    seed: int,
    options: SamplingOptions,
    reader: PromptReader,
    sampler: Sampler,
) -> Groups:
    stop_ids, limit = reader.stop_ids(options.stop), reader.position_limit
    queries = []
    for number, prompt in enumerate(prompts):
        room = limit - len(prompt.ids) if limit else options.max_new_tokens
        if room < 1:
            cause = f"the prompt has {len(prompt.ids)} tokens, but the model reads {limit}"
            raise error_at(prompt.place, cause)
        seeds = [stable_seed("sample", seed, number, sample) for sample in range(count)]
        most = min(room, options.max_new_tokens)
        queries.append(Query(prompt.ids, seeds, most, stop_ids, prompt.attachments))
    groups = sampler.start(queries, options)()
    for answer in (answer for group in groups for answer in group):
        answer.text = reader.text(answer.ids)
    return groups
