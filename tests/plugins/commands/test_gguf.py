"""GGUF exports, as llama.cpp and Ollama read them."""

import json
import os
import re
from pathlib import Path

import gguf
import pytest
import tokenizers
import torch
import transformers
from helpers import ROOT, quick_only, run, stack
from llama_cpp import free_port, llama_server, program, serving
from transformers.convert_slow_tokenizer import TikTokenConverter, bytes_to_unicode

from lightron_core import Engine, LightronError, parse_config
from lightron_core.api.data import Tokenizer
from lightron_core.testing import tiny_config
from lightron_plugins.commands.export.gguf.modelfile import modelfile
from lightron_plugins.commands.export.gguf.vocabulary import SPLITS, describe_tokenizer

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = [
    "Hello, world! It's 2026: we'll pay 1234567.89 EUR.",
    "def f(x):\n\n    return  x**2  # CamelCase\t\r\n   42",
    " Grüße aus Köln, 東京 🙂 नमस्ते",
]
SIZES = {"vocab_size": 132, "hidden_size": 96, "intermediate_size": 64, "head_dim": 16}
SPARSE = {"moe_intermediate_size": 32, "mlp_only_layers": [], "num_experts": 4}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e3,
    "factor": 4.0,
    "original_max_position_embeddings": 16,
}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
GEMMA = {
    "query_pre_attn_scalar": 16,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
}
HYBRID = {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "head_dim": 32}
FAMILIES = [
    ("llama", {"rope_parameters": LLAMA3, "tie_word_embeddings": False}),
    ("mixtral", {}),
    ("gemma3_text", GEMMA),
    ("qwen3_moe", SPARSE | {"norm_topk_prob": True}),
    (
        "llama",
        {
            "attention_bias": True,
            "mlp_bias": True,
            "rope_parameters": {"rope_type": "linear", "factor": 2.0},
        },
    ),
    ("mistral", {"sliding_window": 300}),
    (
        "ministral3",
        {
            "rope_parameters": YARN
            | {"llama_4_scaling_beta": 0.3, "mscale": 1.0, "mscale_all_dim": 1.0},
            "max_position_embeddings": 64,
        },
    ),
    ("qwen2", {"rope_parameters": YARN, "max_position_embeddings": 64}),
    ("qwen2_moe", SPARSE | {"shared_expert_intermediate_size": 64, "tie_word_embeddings": False}),
    ("qwen2_moe", SPARSE | {"shared_expert_intermediate_size": 64}),
    ("qwen3", {}),
    ("qwen3_5_text", HYBRID),
    (
        "qwen3_5_moe_text",
        HYBRID
        | {
            "intermediate_size": None,
            "moe_intermediate_size": 32,
            "shared_expert_intermediate_size": 32,
        },
    ),
    ("gemma2", GEMMA),
    (
        "gemma4_text",
        {
            "vocab_size_per_layer_input": 132,
            "global_head_dim": 32,
            "hidden_size_per_layer_input": 8,
            "num_kv_shared_layers": 2,
            "layer_types": ["sliding_attention", "full_attention"] * 2,
        },
    ),
    ("gemma3", GEMMA),
    ("qwen3_vl", {}),
]
PROMPT = list(b"The quick brown fox jumps over it")


def saved(backend, folder, **special):
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **special).save_pretrained(
        folder
    )
    return str(folder)


def ascii_tokenizer(folder):
    """llama.cpp's server refuses an answer that is no UTF-8, as random bytes would be."""
    vocabulary = {letter: byte for byte, letter in bytes_to_unicode().items() if byte < 128}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges=[]))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(False, use_regex=False)
    return saved(backend, folder, eos_token="<|end|>")


def tiny_run(folder, family="llama", changes=None, plugins="", **model):
    """A checkpoint in which every parameter counts, with its greedy answer to PROMPT."""
    sizes = {key: value for key, value in (SIZES | (changes or {})).items() if value is not None}
    if "tokenizer" not in model:
        model["tokenizer"] = ascii_tokenizer(folder / "tokenizer")
    config = tiny_config(
        folder,
        stack(plugins),
        family,
        model_config=sizes | {"initializer_range": 0.1},
        model=model,
        training={"precision": "fp32"},
    )
    with Engine(config) as engine:
        generator = torch.Generator().manual_seed(0)
        for entry in (entry for entry in engine.trainer.ctx.ledger if not entry.codec):
            entry.tensor.detach().add_(torch.randn(entry.shape, generator=generator) / 10)
        engine.save()
        [[answer]] = engine.sample([{"input_ids": PROMPT}], max_new_tokens=8, temperature=0)
    return config.output_dir, answer


def assert_answers_alike(post, answer, tolerance=0.02):
    how = {"temperature": 0, "n_probs": 1, "return_tokens": True}
    found = post("/completion", prompt=PROMPT, n_predict=len(answer.ids), **how)
    assert found["tokens"] == answer.ids
    logprobs = [each["logprob"] for each in found["completion_probabilities"]]
    assert logprobs == pytest.approx(answer.logprobs, abs=tolerance)


@pytest.mark.long_after_first
@pytest.mark.parametrize(("family", "changes"), quick_only(FAMILIES, 0, 1, 2, 3))
def test_llama_cpp_computes_what_each_family_does(tmp_path, lightron, family, changes):
    run_dir, answer = tiny_run(tmp_path, family, changes)
    lightron("export", run_dir, "out", "--format", "gguf", "--dtype", "f32")
    with llama_server(tmp_path / "out/model.gguf") as post:
        assert_answers_alike(post, answer)


@pytest.mark.long
def test_a_model_with_a_draft_is_written_without_it(tmp_path, lightron):
    run_dir, answer = tiny_run(tmp_path, "qwen3_5_text", HYBRID, "mtp")
    shown = lightron("export", run_dir, "out", "--format", "gguf", "--dtype", "f32")
    assert "without its drafts" in " ".join(shown.split())
    with llama_server(tmp_path / "out/model.gguf") as post:
        assert_answers_alike(post, answer)


@pytest.mark.long_after_first
@pytest.mark.parametrize("dtype", ["f16", "bfloat16", "Q8_0"])
def test_each_dtype_keeps_the_values_and_a_router_in_fp32(tmp_path, lightron, dtype):
    run_dir, _ = tiny_run(tmp_path, "mixtral", {"intermediate_size": 48})

    def tensors(name):
        lightron("export", run_dir, name, "--format", "gguf", "--dtype", name)
        return {each.name: each for each in gguf.GGUFReader(f"{name}/model.gguf").tensors}

    exact, rounded = tensors("f32"), tensors(dtype)
    kinds = {name.removeprefix("blk.0."): each.tensor_type.name for name, each in rounded.items()}
    assert kinds["ffn_up_exps.weight"] == dtype.upper().replace("LOAT", "")
    assert kinds["ffn_gate_inp.weight"] == kinds["attn_norm.weight"] == "F32"
    assert kinds["ffn_down_exps.weight"] in ("F16", "BF16")  # 48 is no multiple of Q8_0's 32
    for name, each in rounded.items():
        found = gguf.dequantize(each.data, each.tensor_type)
        assert abs(found - exact[name].data).max() < abs(exact[name].data).max() / 200


@pytest.mark.parametrize(
    ("family", "changes", "targets"),
    quick_only(
        [
            ("mixtral", {}, "all-linear"),
            ("llama", {"tie_word_embeddings": False}, "[k_proj, lm_head]"),
            ("qwen3_5_text", HYBRID, "[in_proj_z, out_proj, q_proj]"),
        ],
        0,
    ),
)
def test_an_adapter_runs_over_its_quantised_base(tmp_path, lightron, family, changes, targets):
    plugins = f"lora: {{alpha: 5, targets: {targets}}}, quantize"
    run_dir, answer = tiny_run(tmp_path, family, changes, plugins)
    shown = lightron("export", run_dir, "out", "--format", "gguf", "--dtype", "f32", "--adapter")
    assert "the run has quantised it" in " ".join(shown.split())
    assert (
        (tmp_path / "out/Modelfile").read_text().startswith("FROM ./base.gguf\nADAPTER ./adapter")
    )
    with llama_server(tmp_path / "out/base.gguf", "--lora", "out/adapter.gguf") as post:
        assert_answers_alike(post, answer)


def trained_tokenizer(folder, kind):
    """One that splits text as a published one does, trained on this file."""
    split, corpus = (
        tokenizers.pre_tokenizers,
        [*TEXTS * 9, *Path(__file__).read_text().split("\n\n")],
    )
    how = {"vocab_size": 700, "special_tokens": ["<unk>", "<s>", "</s>"], "show_progress": False}
    if kind in SPLITS.values():
        [steps] = [steps for steps, name in SPLITS.items() if name == kind]
        backend = tokenizers.Tokenizer(
            tokenizers.models.BPE(ignore_merges=kind in ("llama-bpe", "tekken"))
        )
        first = [split.Digits(True)] if "digits" in steps else []
        if "words" not in steps:
            first = [split.Split(tokenizers.Regex(steps[0]), "isolated")]
        last = split.ByteLevel(False, use_regex="words" in steps)
        backend.pre_tokenizer = split.Sequence([*first, last])
        how["initial_alphabet"] = split.ByteLevel.alphabet()
    else:
        backend = tokenizers.Tokenizer(tokenizers.models.BPE(byte_fallback=True))
        prefix = [tokenizers.normalizers.Prepend("▁")] * (kind == "pieces with a prefix")
        spaces = tokenizers.normalizers.Replace(" ", "▁")
        backend.normalizer = tokenizers.normalizers.Sequence([*prefix, spaces])
        how["special_tokens"] += [f"<0x{byte:02X}>" for byte in range(256)]
        how |= {"limit_alphabet": 70, "max_token_length": 6}
    backend.train_from_iterator(corpus, tokenizers.trainers.BpeTrainer(**how))
    description = json.loads(backend.to_str())
    description["added_tokens"] = description["added_tokens"][:3]
    backend = tokenizers.Tokenizer.from_str(json.dumps(description))
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", None, [("<s>", 1)])
    return saved(backend, folder, unk_token="<unk>", bos_token="<s>", eos_token="</s>")


@pytest.mark.long_after_first
@pytest.mark.parametrize(
    "kind", quick_only(["pieces with a prefix", "pieces", *SPLITS.values()], 0, 4)
)
def test_llama_cpp_tokenises_as_each_kind_of_tokenizer(tmp_path, lightron, kind):
    folder = trained_tokenizer(tmp_path / "tokenizer", kind)
    new = {"tokenizer": folder, "new_tokens": ["<|call|>"]}
    lightron(
        "export",
        tiny_run(tmp_path, "llama", {"vocab_size": 704}, **new)[0],
        "out",
        "--format",
        "gguf",
    )
    ours = Tokenizer(Path(folder), new_tokens=["<|call|>"]).full
    with llama_server(tmp_path / "out/model.gguf") as post:
        for text in [*TEXTS, "one<|call|>two</s>", Path(gguf.__file__).read_text()]:
            if kind == "tekken":  # llama.cpp 9222 takes combining marks for no part of a word there
                text = text.removesuffix("नमस्ते")
            assert (
                post("/tokenize", content=text, add_special=True)["tokens"] == ours(text).input_ids
            )


@pytest.mark.long_after_first
@pytest.mark.parametrize(
    ("family", "changes", "plugins", "flags", "message"),
    [
        ("olmo2", {}, "", [], "does not write olmo2, only llama.*convert_hf_to_gguf.py"),
        ("qwen3_moe", {}, "", [], "qwen3moe cannot have dense layers among the experts"),
        ("qwen3", {"attention_bias": True}, "", [], "no place for .*bias in llama.cpp's qwen3"),
        ("qwen2", {"head_dim": 8}, "", [], "qwen2 cannot have a head_dim of its own"),
        ("gemma2", GEMMA | {"tie_word_embeddings": False}, "", [], "a head of its own"),
        ("gemma4_text", {"vocab_size_per_layer_input": 132}, "", [], "those that share keys"),
        (
            "gemma4_text",
            FAMILIES[-3][1],
            "lora: {targets: all-linear}",
            ["--adapter"],
            "per_layer_model",
        ),
        ("gemma2", {}, "", [], "gemma2 cannot have these layer_types"),
        ("llama", {}, "", ["--dtype", "q4_k_m"], "--dtype: found 'q4_k_m'.*q8_0"),
        ("llama", {}, "", ["--adapter"], "was not trained with adapters"),
        ("llama", {}, "lora: {full: [norm]}", ["--adapter"], "the run has changed norm"),
        ("llama", {}, "lora: {targets: lm_head}", ["--adapter"], "no place for lm_head.lora_A"),
    ],
)
def test_what_cannot_be_written_is_named(
    tmp_path, lightron, family, changes, plugins, flags, message
):
    run_dir, _ = tiny_run(tmp_path, family, changes, plugins)
    error = lightron("export", run_dir, "out", "--format", "gguf", *flags, status=2)
    assert re.search(message, " ".join(error.split())) and not list(tmp_path.glob("*out*"))


@pytest.mark.parametrize(
    ("part", "value", "message"),
    [
        ("normalizer", tokenizers.normalizers.Lowercase(), "changes text by Lowercase"),
        (
            "post_processor",
            tokenizers.processors.TemplateProcessing("$A </s>", None, [("</s>", 2)]),
            "adds other",
        ),
        ("pre_tokenizer", tokenizers.pre_tokenizers.Whitespace(), "splits text"),
    ],
)
def test_a_tokenizer_that_llama_cpp_cannot_repeat_is_refused(tmp_path, part, value, message):
    tokenizer = Tokenizer(Path(trained_tokenizer(tmp_path, "gpt-2")))
    setattr(tokenizer.full.backend_tokenizer, part, value)
    with pytest.raises(LightronError, match=message):
        describe_tokenizer(tokenizer, 700)


def test_the_splits_are_those_of_transformers_tokenizers():
    from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX as qwen2
    from transformers.models.qwen3_5.tokenization_qwen3_5 import PRETOKENIZE_REGEX as qwen35

    published = [TikTokenConverter().pattern, qwen2, qwen35]
    assert [SPLITS[each,] for each in published] == ["llama-bpe", "qwen2", "qwen35"]


def test_a_template_that_go_cannot_repeat_is_left_to_ollama():
    tokenizer = Tokenizer(None)
    tokenizer.full.chat_template = (
        "{% for m in messages %}{{ loop.index }}. {{ m.content }}{% endfor %}"
    )
    text, [warning] = modelfile(tokenizer, "model.gguf", None, {})
    assert text == 'FROM ./model.gguf\nPARAMETER stop "<|end|>"\n' and "no TEMPLATE" in warning


TALKS = [
    [{"role": "user", "content": "What is the capital of France?"}],
    [
        {"role": "system", "content": "Answer in one word."},
        {"role": "user", "content": "What colour is snow?"},
        {"role": "assistant", "content": "White."},
        {"role": "user", "content": "And grass?"},
    ],
]


def published_run(folder, hub_model):
    hub_model(SMOL, weights=True)
    training = {"precision": "fp32", "seq_length": 128}
    config = parse_config(
        {"output_dir": folder, "model": {"name": SMOL}, "plugins": ["lora"], "training": training}
    )
    with Engine(config) as engine:
        engine.save()
        prompts = [{"messages": talk} for talk in TALKS]
        return [group[0] for group in engine.sample(prompts, max_new_tokens=24, temperature=0)]


@pytest.mark.long
@pytest.mark.parametrize("dtype", quick_only(["f16", "bf16", "q8_0"], 0))
def test_a_published_model_has_our_ids_and_greedy_answers(tmp_path, lightron, hub_model, dtype):
    answers = published_run(tmp_path / "run", hub_model)
    lightron("export", "run", "out", "--format", "gguf", "--dtype", dtype)
    ours = Tokenizer(hub_model(SMOL)).full
    with llama_server(tmp_path / "out/model.gguf", "--jinja") as post:
        for text in [*TEXTS, (ROOT / "README.md").read_text()]:
            assert (
                post("/tokenize", content=text, add_special=True)["tokens"] == ours(text).input_ids
            )
        for talk, answer in zip(TALKS, answers, strict=True):
            reply = post("/v1/chat/completions", messages=talk, temperature=0, max_tokens=24)
            [choice] = reply["choices"]
            assert (choice["message"]["content"], choice["finish_reason"]) == (
                answer.text,
                answer.finish,
            )
    assert answers[0].finish == "stop" and "Paris" in answers[0].text


@pytest.mark.slow
def test_ollama_prompts_and_answers_as_we_do(tmp_path, lightron, hub_model):
    ollama, port = program("ollama"), free_port()
    answers = published_run(tmp_path / "run", hub_model)
    lightron("export", "run", "out", "--format", "gguf")
    ours = Tokenizer(hub_model(SMOL)).full
    env = {"HOME": str(tmp_path), "OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1"}
    env["PATH"] = os.environ["PATH"]
    with serving([ollama, "serve"], port, "/api/version", tmp_path / "log", env=env) as post:
        assert run(ollama, "create", "ours", "-f", "out/Modelfile", env=env).returncode == 0
        for talk, answer in zip(TALKS, answers, strict=True):
            options = {"temperature": 0, "repeat_penalty": 1, "num_predict": 24, "num_thread": 1}
            reply = post("/api/chat", model="ours", messages=talk, stream=False, options=options)
            prompt = ours.apply_chat_template(talk, add_generation_prompt=True)["input_ids"]
            assert (reply["prompt_eval_count"], reply["message"]["content"]) == (
                len(prompt),
                answer.text,
            )
