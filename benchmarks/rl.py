"""Sampling, shared prompts and GRPO: python benchmarks/rl.py [RACE ...] [--turns N]

All are on SmolLM2-135M-Instruct, in one process with every core. The two sides of a race take
turns, and a ratio is the median over the turns after the first, with its range.
"""

import json
import random
from pathlib import Path
from typing import Any

import torch
import transformers
from turns import Side, main, report

from lightron_core import Config, Engine, parse_config

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = json.loads(Path(__file__).with_name("gsm8k_questions.json").read_bytes())["questions"]
PROMPTS = [{"prompt": [{"role": "user", "content": question}]} for question in QUESTIONS]
GROUP, NEW_TOKENS, RATE = 8, 96, 1e-6


def config_of(folder: Path, precision: str, training: dict[str, Any], **sections: Any) -> Config:
    training |= {"precision": precision, "learning_rate": RATE, "lr_schedule": "constant"}
    training |= {"device": "cpu", "auto_plugins": []}
    values = {"output_dir": folder, "model": {"name": MODEL}, "training": training}
    return parse_config(values | sections)


def sampling(folder: Path, precision: str, turns: int) -> None:
    """Both draw from the whole distribution, and count the tokens up to each answer's end."""
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    chats = [each["prompt"] for each in PROMPTS]
    seeds = iter(range(turns + 1))

    def theirs() -> float:
        how = {"add_generation_prompt": True, "padding": True, "return_tensors": "pt"}
        inputs = tokenizer.apply_chat_template(chats, **how)
        rows = model.generate(
            **inputs, do_sample=True, top_k=0, max_new_tokens=NEW_TOKENS, num_return_sequences=GROUP
        )
        ends = rows[:, inputs.input_ids.shape[1] :] == tokenizer.eos_token_id
        return float((ends.cumsum(1) - ends.long() == 0).sum())

    def ours() -> float:
        groups = engine.sample(PROMPTS, NEW_TOKENS, n=GROUP, seed=next(seeds))
        return sum(len(answer.ids) for group in groups for answer in group)

    with Engine(config_of(folder, precision, {})) as engine:
        report("sampling, against transformers' `generate`", "tokens/s", ours, theirs, turns)


def sharing(folder: Path, precision: str, turns: int) -> None:
    """Whole steps, with the update, on 8 answers of 32 tokens to prompts of 448."""
    rng = random.Random(0)

    def tokens(count: int) -> list[int]:
        return [rng.randrange(49152) for _ in range(count)]

    def step_on(prompts: list[list[int]]) -> Side:
        examples = [
            {"input_ids": prompt + answer, "labels": [-100] * 448 + answer, "advantage": 1.0}
            for prompt in prompts
            for answer in [tokens(32)]
        ]

        def step() -> float:
            engine.forward_backward(examples)
            engine.update()
            return 480 * GROUP

        return step

    config = config_of(folder, precision, {"seq_length": 480}, objective="policy-gradient")
    with Engine(config) as engine:
        sides = step_on([tokens(448)] * GROUP), step_on([tokens(448) for _ in range(GROUP)])
        report("one prompt, against 8 different ones", "tokens/s", *sides, turns)


def digits(completions: list[Any], **_: Any) -> list[float]:
    """It differs between answers, so that no group's advantages are all 0."""
    return [sum(map(str.isdigit, each[0]["content"])) / 10 for each in completions]


def grpo(folder: Path, precision: str, turns: int) -> None:
    """A step samples 32 answers, scores them, and updates once. Neither side recomputes."""
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    (data := folder / "prompts.jsonl").write_text("\n".join(map(json.dumps, PROMPTS)))
    training = {"seq_length": 256, "global_batch_size": len(PROMPTS), "micro_batch_size": GROUP}
    rollouts = {"reward": f"{__file__}:digits", "group_size": GROUP, "max_new_tokens": NEW_TOKENS}
    config = config_of(folder, precision, training, dataset={"name": str(data)}, rollouts=rollouts)
    arguments = GRPOConfig(
        str(folder / "trl"),
        use_cpu=True,
        bf16=precision == "bf16",
        model_init_kwargs={"dtype": "float32"},
        gradient_checkpointing=False,
        per_device_train_batch_size=GROUP,
        gradient_accumulation_steps=len(PROMPTS),
        num_generations=GROUP,
        max_completion_length=NEW_TOKENS,
        learning_rate=RATE,
        max_steps=1,
        save_strategy="no",
        logging_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    trainer = GRPOTrainer(MODEL, digits, arguments, Dataset.from_list(PROMPTS))
    trainer.remove_callback(transformers.PrinterCallback)

    def theirs() -> float:
        trainer.train()
        return 60 * len(PROMPTS) * GROUP

    def ours() -> float:
        engine.train_step()
        return 60 * len(PROMPTS) * GROUP

    with Engine(config) as engine:
        report("a step of GRPO, against TRL's", "answers a minute", ours, theirs, turns)


RACES = {"sampling": sampling, "sharing": sharing, "grpo": grpo}


if __name__ == "__main__":
    main(__doc__, RACES, turns=5)
