"""Text from a run or a model. transformers does the work, with its KV cache."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from lightron_core.api import LightronError, as_path, first_line
from lightron_core.api.data import FormSetting, Tokenizer, form_for
from lightron_core.api.family import without_bars
from lightron_core.api.kernels import has_bf16
from lightron_core.api.tools import Hub, checkpoint_in, position_limit
from lightron_plugins.commands.export.exporting import export_run


def generate(
    name: str,
    prompt: str,
    *,
    chat: bool | None = None,
    max_new_tokens: int = 200,
    temperature: float = 0.0,
    seed: int = 0,
    trust_remote_code: bool = False,
    system: str | None = None,
    trusted: Sequence[str] = (),
) -> str:
    """The continuation of `prompt` or, through a chat template, the answer to it."""
    if system and chat is False:
        raise LightronError("--system: a system prompt needs the chat template.")
    with tempfile.TemporaryDirectory() as scratch:
        template_arguments = {}
        if checkpoint := checkpoint_in(as_path(name)):
            dataset = checkpoint.manifest["config"]["dataset"]
            template_arguments = dataset.get("chat_template_kwargs", {})
            folder = Path(scratch) / "model"
            export_run(as_path(name), folder, trusted=trusted)
        else:
            folder = Hub().fetch_model(name, "model", trust_remote_code)
        if not any(folder.glob("tokenizer*")):
            raise LightronError(f"{name} has no tokenizer, so it cannot read a prompt.")
        own = Tokenizer(folder, trust_remote_code)
        tokenizer = own.full
        if (chat or system) and not tokenizer.chat_template:
            raise LightronError(f"{'--chat' if chat else '--system'}: {name} has no chat template.")
        if tokenizer.chat_template and chat is not False:
            form_for(FormSetting(own)).stop_tokens()  # it refuses a template that never ends
            ids = _as_question(tokenizer, prompt, system, template_arguments)
        else:
            ids = tokenizer(prompt).input_ids or [tokenizer.eos_token_id]

        model = _load_model(name, folder, trust_remote_code)
        if limit := position_limit(model.config):
            if len(ids) >= limit:
                raise LightronError(f"the prompt has {len(ids)} tokens, but {name} reads {limit}.")
            max_new_tokens = min(max_new_tokens, limit - len(ids))
        inputs = torch.tensor([ids], device=model.device)
        torch.manual_seed(seed)
        output = model.generate(
            inputs,
            attention_mask=torch.ones_like(inputs),
            max_new_tokens=max_new_tokens,
            pad_token_id=tokenizer.eos_token_id,
            use_cache=True,
            do_sample=temperature > 0,
            **({"temperature": temperature} if temperature else {}),
        )
    return str(tokenizer.decode(output[0, len(ids) :], skip_special_tokens=True))


def _as_question(tokenizer: Any, prompt: str, system: str | None, arguments: Any) -> list[int]:
    opening = [{"role": "system", "content": system}] if system else []
    question = [*opening, {"role": "user", "content": prompt}]
    return tokenizer.apply_chat_template(
        question, add_generation_prompt=True, return_dict=False, **arguments
    )


def _load_model(name: str, folder: Path, trusted: bool) -> Any:
    import transformers

    on_gpu = torch.cuda.is_available()
    device = torch.device("cuda" if on_gpu else "cpu")
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trusted)
        loader = transformers.AutoModelForCausalLM
        if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            loader = transformers.AutoModelForImageTextToText
        with without_bars(transformers.logging):
            return loader.from_pretrained(
                folder,
                dtype=torch.bfloat16 if has_bf16(device) else torch.float32,
                use_safetensors=True,
                trust_remote_code=trusted,
                experts_implementation=None if on_gpu else "eager",
            ).to(device)
    except (OSError, ValueError) as error:
        raise LightronError(f"transformers cannot load {name}: {first_line(error)}") from None
