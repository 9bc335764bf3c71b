import contextlib
import json
import os
import subprocess
import sys
import time

import psutil
import pytest

from ascend_compile.files import InputError
from ascend_compile.platform.commands.flags import parse_engine_flags
from tests.support.commands import ascend_compile
from tests.support.workloads import slow
from tools.forked import private_vllm_cache
from tools.null_npu.models import write_model

SEVENTY_BILLION = {
    "num_hidden_layers": 80,
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "vocab_size": 128256,
}


def dump(folder, model, *flags):
    cache = private_vllm_cache(folder / "cache")
    return ascend_compile(
        "dump", model, "-O3", "--skip-tokenizer-init", "--out", folder / "dump", *flags, VLLM_CACHE_ROOT=cache
    )


def test_a_dump_for_the_host_has_each_stage_and_leaves_other_files_alone(tmp_path):
    (tmp_path / "dump").mkdir()
    (tmp_path / "dump/notes.py").write_text("mine")
    done = dump(tmp_path, write_model("qwen3-head-64", tmp_path / "model"))
    assert done.status == 0 and "6 x add_rms_norm" in done.out and " on host" in done.out, done.err
    report = json.loads((tmp_path / "dump/report.json").read_text())
    assert report["launches"]["before"] > 2 * report["launches"]["after"] > 0
    assert {graph["mode"] for graph in report["graphs"] if graph["estimated"]} == {"FULL", "PIECEWISE"}
    names = {path.name for path in (tmp_path / "dump").iterdir()}
    assert {"index.html", "dynamo_code_0.py", "piece_1_2_fused.py", "notes.py"} <= names


@slow
def test_seventy_billion_parameters_dump_in_four_gigabytes(tmp_path):
    model = write_model(
        "llama", tmp_path / "model", **SEVENTY_BILLION, num_attention_heads=64, num_key_value_heads=8
    )
    command = psutil.Popen(
        ["ascend-compile", "dump", model, "-O3", "--skip-tokenizer-init", "--out", tmp_path / "dump"]
    )
    peak = 0
    while command.poll() is None:
        with contextlib.suppress(psutil.NoSuchProcess):
            peak = max(peak, sum(each.memory_info().rss for each in (command, *command.children(True))))
        time.sleep(0.1)
    print(f"peak {peak / 1e9:.2f} GB")
    assert command.returncode == 0 and peak < 4e9
    assert (tmp_path / "dump/index.html").stat().st_size < 5e6


def test_no_such_model_and_a_broken_config(tmp_path):
    assert "there is no model at" in dump(tmp_path, tmp_path / "absent").refusal()
    (tmp_path / "config.json").write_text('{"model_type": "llama",')
    assert "config.json: Expecting" in dump(tmp_path, tmp_path).refusal()


@pytest.mark.parametrize("name", ["config.json", "quant_model_description.json"])
@pytest.mark.parametrize(
    ("content", "size", "cause"),
    [
        ('{"a": "W8', None, "Unterminated"),
        ("[]", None, "one JSON object"),
        ("[" * 100_000, None, "recursion"),
        ('{"text_config": {"num_hidden_layers": 10000000}}', None, "must be from 1 to 1024"),
        ("{}", 1 << 30, "at most 128 MiB"),
    ],
    ids=["cut", "mistyped", "nested", "layers", "huge"],
)
def test_a_models_files_are_checked_before_vllm_reads_them(tmp_path, name, content, size, cause):
    (tmp_path / name).write_text(content)
    os.truncate(tmp_path / name, size or len(content))
    with pytest.raises(InputError, match=f"{name}: .*{cause}"):
        parse_engine_flags(str(tmp_path), [])


@pytest.mark.parametrize(
    ("changes", "flags", "cause"),
    [
        ({"architectures": ["NoSuchForCausalLM"], "model_type": "no_such"}, [], "no_such"),
        pytest.param({"hidden_size": "wide"}, [], "hidden_size", marks=slow),
        pytest.param({}, ["--no-such-flag"], "--no-such-flag", marks=slow),
        pytest.param(
            {},
            ["-cc.inductor_compile_config.ascend_compile.disable=swigul"],
            "did you mean 'swiglu'",
            marks=slow,
        ),
    ],
)
def test_what_vllm_refuses(tmp_path, changes, flags, cause):
    assert cause in dump(tmp_path, write_model("qwen3", tmp_path / "model", **changes), *flags).refusal()


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("dump", "a file", "cannot write a dump to"),
        ("dump/index.html", "<h1>My site</h1>", "index.html is not from a dump"),
        ("dump/report.json", '{"sales": 1}', "would replace it"),
        ("dump/report.json", '{"format": 2}', "upgrade ascend-compile"),
    ],
)
def test_a_folder_that_cannot_take_a_dump_is_left_alone(tmp_path, name, content, cause):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text(content)
    assert cause in dump(tmp_path, "any").refusal() and (tmp_path / name).read_text() == content


def test_help_imports_nothing_heavy():
    code = (
        "import sys, ascend_compile.cli; print({'torch', 'vllm', 'griffe', 'pygraphviz'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
