"""Runs the commands of docs/guide.md on the simulated NPU, and looks for the output that the page shows.

Numbers may differ, and `...` stands for anything. With `-s`, the real output is printed.
"""

import contextlib
import os
import re
import sys

import pytest
import tokenizers
import transformers

from tests.support.commands import ROOT, run
from tests.support.workloads import slow
from tools.forked import private_vllm_cache
from tools.null_npu.checkpoints import write_checkpoint
from tools.served import serve

GUIDE = (ROOT / "docs/guide.md").read_text()
SECTIONS = dict(part.split("\n", 1) for part in re.split(r"^###? (?:\d\. )?", GUIDE, flags=re.MULTILINE)[1:])
FLAGS = (
    "--max-num-seqs=8 --max-model-len=128 --max-num-batched-tokens=32 --kv-cache-memory-bytes=16M "
    '--additional-config={"enable_cpu_binding":false}'
)
RUNS = [
    ["Install"],
    *(
        pytest.param(names, marks=slow)
        for names in (["Check"], ["Estimate"], ["Verify"], ["Measure"], ["Serve", "Watch"], ["Roll back"])
    ),
]


def commands(text):
    """Each command of the console blocks, with the lines of output that follow it."""
    for block in re.findall(r"```console\n(.*?)```", text, re.DOTALL):
        for entry in re.split(r"^\$ ", block, flags=re.MULTILINE)[1:]:
            command, *shown = entry.replace("\\\n", "").splitlines()
            yield command, shown


def assert_shows(output, shown):
    print(output)
    rest = iter(" ".join(line.split()) for line in output.splitlines())
    for line in filter(str.strip, shown):
        parts = (re.split(r"\b\d+(?:[.,]\d+)*", " ".join(part.split())) for part in line.split("..."))
        pattern = ".*".join(r"\d[\d.,e-]*".join(map(re.escape, part)) for part in parts)
        assert line == "..." or any(re.search(pattern, each) for each in rest), f"no line like {line!r}"


def write_model(folder):
    write_checkpoint(
        "qwen3", folder, num_hidden_layers=2, hidden_size=256, intermediate_size=256, vocab_size=256
    )
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(unk_token="?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    words.train_from_iterator(
        [GUIDE], tokenizers.trainers.WordLevelTrainer(vocab_size=256, special_tokens=["?"])
    )
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)


def private_pip(folder):
    """A folder for PATH, whose pip has an environment of its own. test_install.py covers dependencies."""
    own = folder / "venv"
    (pip := folder / "pip").parent.mkdir()
    pip.write_text(
        f"#!/bin/sh -e\nunset PYTHONPATH\n{sys.executable} -m venv {own}\n"
        f'[ "$1" != install ] || set -- "$@" --no-deps\nexec {own}/bin/python -m pip "$@"\n'
    )
    pip.chmod(0o755)
    return folder


@pytest.mark.parametrize("names", RUNS, ids="+".join)
def test_the_commands_give_what_the_page_shows(tmp_path, names):
    text = "".join(SECTIONS[name] for name in names)
    if "$MODEL" in text:
        write_model(tmp_path / "tiny-qwen3")
    (tmp_path / "ascend-compile").symlink_to(ROOT)
    env = {
        "MODEL": "tiny-qwen3",
        "FLAGS": FLAGS,
        "PATH": f"{private_pip(tmp_path / 'bin')}{os.pathsep}{os.environ['PATH']}",
        "NULL_NPU_COMPUTE": "1",
        "VLLM_CACHE_ROOT": private_vllm_cache(tmp_path / "cache"),
        "VLLM_WORKER_MULTIPROC_METHOD": "fork",
        "NO_PROXY": "127.0.0.1",
    }
    with contextlib.ExitStack() as servers:
        url = "http://127.0.0.1:8000"
        for command, shown in commands(text):
            print("$", command)
            if "vllm serve" in command:
                servers.close()
                server = servers.enter_context(serve(["bash", "-c", f'{command} "$@"', "-"], tmp_path, env))
                url = server.url
                assert_shows(server.output, shown)
            else:
                assert url != "http://127.0.0.1:8000" or url not in command, "no server of ours is running"
                command = command.replace("http://127.0.0.1:8000", url)
                done = run("bash", "-o", "pipefail", "-c", command, cwd=tmp_path, **env)
                assert done.status == 0, done.out + done.err
                assert_shows(done.out, shown)


def test_every_command_of_the_page_is_in_a_section_that_runs():
    tested = [name for each in RUNS for name in getattr(each, "values", [each])[0]]
    assert list(commands(GUIDE)) == [each for name in tested for each in commands(SECTIONS[name])]
