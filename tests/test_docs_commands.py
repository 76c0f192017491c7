"""Every command in the manual is run. Those in `bash` blocks need models, data or minutes."""

import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
from helpers import LIGHTRON, ROOT, write_jsonl
from llama_cpp import program
from manual import PAGES, blocks
from PIL import Image
from torch.distributed.run import parse_args
from typer.main import get_command

from lightron_core import cli


def commands(page, language):
    lines = "".join(blocks(page, language)).replace("\\\n", "").splitlines()
    return [
        shlex.split(line, comments=True)
        for line in lines
        if re.match(r"(\.venv/bin/)?lightron|torchrun", line)
    ]


@pytest.mark.long
@pytest.mark.parametrize("page", sorted(page for page in PAGES if commands(page, "sh")))
def test_commands_in_sh_blocks_run(page, lightron, tmp_path):
    for folder in ("configs", "docs"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    for _, *words in commands(page, "sh"):
        if ">" in words:
            (tmp_path / words[-1]).write_text(lightron(*words[:-2]))
        else:
            words = [re.sub(r"total_steps=\d{3,}", "total_steps=3", word) for word in words]
            if words[0] == "train" and "total_steps" not in str(words):
                words.append("training.total_steps=2")
            lightron(*words)


@pytest.mark.parametrize("page", sorted(page for page in PAGES if commands(page, "bash")))
def test_commands_in_bash_blocks_parse(page):
    for name, *words in commands(page, "bash"):
        words = words[: words.index(">")] if ">" in words else words
        if name == "torchrun":
            assert parse_args(words).training_script == "lightron_core"
        else:
            get_command(cli.app).get_command(None, words[0]).make_context("lightron", words[1:])
        assert all((ROOT / word).exists() for word in words if word.startswith("configs/"))


RUN_ELSEWHERE = {
    r"make |\.venv/bin/python -m pytest|benchmarks/offline.sh": "Makefile",
    "pip install": "tests/test_example_packages.py",
    r"lightron train .*allgather-cp": "tests/test_example_packages.py",
    "llama-server|ollama create": "tests/plugins/commands/test_gguf.py",
    r".*vllm": "tests/plugins/samplers/test_servers.py",  # against a stand-in
    r"lightron export .*--push": "tests/plugins/commands/test_push.py",
}
LOCAL_COPY = "dataset.name=gsm8k.jsonl dataset.subset=null"
SMALLER = {
    r"(prepare|train) configs/finetune-gsm8k.yaml": r"\g<0> " + LOCAL_COPY,
    r"lightron train (configs/\S+|rl.yaml)": r"\g<0> training.total_steps=1",
    r"train configs/rl/sums.yaml": r"\g<0> eval=null",
    r"lightron submit \S+": r"\g<0> --dry-run --ranks-per-node 8 training.device=cpu",
    r"(torchrun) .*? (--max-restarts.*) configs/cluster/llama-8b.yaml": (
        r"HEAD=127.0.0.1; \1 --nnodes=1 --nproc-per-node=2 --local-addr=127.0.0.1 \2 "
        "configs/demo.yaml training.total_steps=2"
    ),
}
"""What it takes to run a line here, and within minutes."""


def write_what_a_reader_has(folder):
    for name in ("configs", "docs"):
        shutil.copytree(ROOT / name, folder / name)
    shutil.copy(ROOT / "configs/rl/sums.jsonl", folder / "questions.jsonl")
    (folder / "run.yaml").write_bytes(subprocess.check_output([LIGHTRON, "init"]))
    Image.new("RGB", (64, 48), "orange").save(folder / "cat.png")
    turns = [{"role": "user", "content": "Who are you?"}, {"role": "assistant", "content": "Pip."}]
    write_jsonl(folder / "chats.jsonl", [{"messages": turns}] * 2)
    write_jsonl(folder / "pictures.jsonl", [{"messages": turns, "image": "cat.png"}] * 2)
    sums = [(f"{n} + 1?", str(n + 1)) for n in range(30)]
    write_jsonl(folder / "gsm8k.jsonl", [{"question": q, "answer": a} for q, a in sums])
    write_jsonl(
        folder / "pairs.jsonl", [{"prompt": q, "chosen": a, "rejected": "?"} for q, a in sums]
    )


def run_lines(lines, folder):
    """What each has printed, by its first two words."""
    programs = Path(LIGHTRON).parent, Path(program("llama-completion")).parent, os.environ["PATH"]
    env = os.environ | {"PATH": ":".join(map(str, programs))}
    printed = {}
    for line in lines:
        if any(re.match(pattern, line) for pattern in RUN_ELSEWHERE):
            continue
        for pattern, replacement in SMALLER.items():
            line = re.sub(pattern, replacement, line)
        how = {"cwd": folder, "env": env, "stdin": subprocess.DEVNULL, "timeout": 900}
        done = subprocess.run(["bash", "-c", line], capture_output=True, text=True, **how)
        assert done.returncode == 0, (line, done.stderr)
        printed[" ".join(line.split()[:2])] = done.stdout
    return printed


def lines_of(block):
    return block.replace("\\\n", "").splitlines()


@pytest.mark.slow
@pytest.mark.parametrize("page", sorted(page for page in PAGES if commands(page, "bash")))
def test_commands_in_bash_blocks_run(page, tmp_path, hub_model):
    for name in ("SmolLM2-135M-Instruct", "SmolVLM-256M-Instruct"):
        hub_model(f"HuggingFaceTB/{name}", weights=True)
    assert all((ROOT / path).exists() for path in RUN_ELSEWHERE.values())
    write_what_a_reader_has(tmp_path)
    lines = lines_of("".join(blocks(page, "bash")))
    if page == "small-hardware.md":  # it goes on from the README's run
        lines = ["lightron init finetune > chat.yaml", "lightron train chat.yaml", *lines]
    printed = run_lines(lines, tmp_path)
    if page == "README.md":
        [answer] = run_lines(
            [next(line for line in lines if "runs/chat " in line)], tmp_path
        ).values()
        assert "Paris" in answer and answer[:120] in printed["llama-completion -m"]
