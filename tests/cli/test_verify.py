import math
import shlex
import sys

import pytest

from ascend_compile.cli.remote import Remote
from ascend_compile.cli.verify.batches import Batcher
from ascend_compile.cli.verify.command import _read_prompts
from ascend_compile.cli.verify.comparison import LogitComparison
from ascend_compile.tolerances import largest_error
from tests.support.commands import ascend_compile, run
from tests.support.workloads import slow
from tools.forked import private_vllm_cache
from tools.host import MOE_MODEL, REAL_MODEL, write_tiny_model

TINY = ["--dtype=float32", "--skip-tokenizer-init", "--max-num-seqs=8", "--kv-cache-memory-bytes=1M"]
TINY += ["-cc.inductor_compile_config.ascend_compile.self_check=false"]


def verify(folder, plant, *sizes, **env):
    sizes = sizes or ["-cc.cudagraph_capture_sizes=[2,4,8]"]
    model, extension = write_tiny_model("qwen3", folder / "model"), f"tests.planted.{plant}.Extension"
    arguments = model, "-O3", *TINY, f"--worker-extension-cls={extension}", *sizes, "--json"
    return ascend_compile(
        "verify", *arguments, cwd=folder, VLLM_CACHE_ROOT=private_vllm_cache(folder / "cache"), **env
    )


@pytest.mark.parametrize("mode", ["VLLM_COMPILE", "NONE"])
def test_a_wrong_rule_is_named_and_its_script_needs_no_model(tmp_path, mode):
    done = verify(tmp_path, "wrong_rule", "-cc.cudagraph_capture_sizes=[2,4,8]", f"-cc.mode={mode}")
    fault = done.json["fault"]
    assert (done.status, fault["kind"], fault["rule"]) == (1, "rewrite", "swiglu")
    assert fault["source"].startswith("qwen") and fault["flag"].endswith("ascend_compile.disable=swiglu")

    script = tmp_path / fault["script"]
    assert str(tmp_path) not in script.read_text()
    faulty = run(sys.executable, script)
    script.write_text(script.read_text().replace("'tests.planted.wrong_rule'", ""))
    healthy = run(sys.executable, script)
    assert (faulty.status, healthy.status) == (1, 0) and "largest relative error" in faulty.out


@slow
def test_a_stale_graph_is_named_and_its_flag_cures_it(tmp_path):
    fault = verify(tmp_path, "stale_graph").json["fault"]
    assert (fault["kind"], fault["mode"], fault["tokens"]) == ("graph", "FULL", 4)
    script = run(sys.executable, tmp_path / fault["script"])
    assert script.status == 1 and "Likely cause: stale metadata" in script.err
    assert verify(tmp_path, "stale_graph", *shlex.split(fault["flag"])).status == 0


@slow
def test_a_stale_graph_that_no_prompt_reaches_is_named(tmp_path):
    flags = "--max-num-seqs=24", "-cc.cudagraph_capture_sizes=[16,24]"
    result = verify(tmp_path, "stale_graph", *flags, STALE_TOKENS="24").json
    assert (result["fault"]["mode"], result["fault"]["tokens"], result["graphs_not_run"]) == ("FULL", 24, [])


def verify_tiny(folder, *flags):
    model = write_tiny_model("qwen3", folder / "model", vocab_size=4096, tie_word_embeddings=False)
    cache = private_vllm_cache(folder / "cache")
    return ascend_compile("verify", model, *flags, cwd=folder, VLLM_CACHE_ROOT=cache)


@slow
def test_a_given_prompt_always_counts(tmp_path):
    (tmp_path / "prompts").write_text("a fine prompt\nthen comes poison\nand one more\n")
    flags = "--dtype=bfloat16", "--worker-extension-cls=tests.planted.wrong_for_one_word.Extension"
    done = verify_tiny(tmp_path, "-O3", *TINY, *flags, "--prompts=prompts", "-cc.cudagraph_mode=NONE")
    assert done.status == 1 and "Of your prompts, these differ: 2." in done.out, done.out + done.err
    assert "With --dtype float32" in done.out


@slow
def test_a_rule_that_is_wrong_only_in_steps_too_large_for_a_graph_is_named(tmp_path):
    fault = verify(tmp_path, "wrong_when_large").json["fault"]
    assert (fault["kind"], fault["rule"]) == ("rewrite", "swiglu")


@slow
def test_an_engine_with_nothing_of_ours_in_it_is_refused(tmp_path):
    assert "nothing to verify" in verify_tiny(tmp_path, "-O3", *TINY, "--enforce-eager").refusal()


@slow
def test_what_was_not_compared_is_named(tmp_path):
    done = verify_tiny(
        tmp_path, "-O3", *TINY, "--dtype=bfloat16", "--enable-lora", "-cc.cudagraph_capture_sizes=[4]"
    )
    print(done.out)
    assert done.status == 0 and "agrees with -O0 as far as it was compared" in done.out, done.out + done.err
    assert "graphs that apply adapters" in done.out and "requests for a LoRA adapter" in done.out


@slow
def test_the_engine_has_a_servers_defaults(tmp_path):
    flags = ["--skip-tokenizer-init", "--kv-cache-memory-bytes=1M"]
    with Remote("verify:VerifiedEngine", str(write_tiny_model("qwen3", tmp_path)), flags, True) as engine:
        assert engine.call("describe")["limits"][0] >= 256  # a bare engine takes 128 requests


@slow
@pytest.mark.parametrize("model", [REAL_MODEL, MOE_MODEL])
def test_a_healthy_bf16_model_raises_no_alarm(tmp_path, model):
    done = ascend_compile("verify", model, "-O3", "--max-model-len=256", "--max-num-seqs=8", cwd=tmp_path)
    assert done.status == 0 and "agrees with -O0" in done.out and "bfloat16" in done.out, done.out
    print(done.out)
    assert "Not compared" not in done.out
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"\n \n", "empty"), ("café".encode("cp1252"), "can't decode"), (b"a" * 2**21, "larger than 1 MiB")],
    ids=["empty", "cp1252", "large"],
)
def test_bad_prompts_are_refused_before_an_engine_starts(tmp_path, content, cause):
    (tmp_path / "prompts").write_bytes(content)
    assert cause in ascend_compile("verify", "any", "--prompts", tmp_path / "prompts").refusal()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_prompts_are_read_as_they_were_written(tmp_path, encoding):
    (tmp_path / "prompts").write_bytes("  indented \r\n\r\n你好\x0cpage\n".encode(encoding))
    assert _read_prompts(tmp_path / "prompts") == ["  indented ", "你好\x0cpage"]


BATCHER = Batcher(range(100, 200), most_requests=8, longest_request=32, most_step_tokens=64)
PROMPTS = [(i, i + 1) for i in range(7)]


def distance(logits_of, prompts=PROMPTS):
    """`logits_of(batch, row)` gives wrong logits, or None for the right ones."""

    def run(batch, wrong=logits_of):
        return [[(1, wrong(batch, row) or [0.0, 2.0])] for row in range(len(batch))]

    batches = BATCHER.of_prompts(prompts)
    return LogitComparison(
        batches, lambda batch: run(batch, lambda *_: None), BATCHER.stand_ins, 0.2
    ).distance(run)


@pytest.mark.parametrize("prompts", [PROMPTS, PROMPTS[:1]])
def test_one_unusual_prompt_is_reported_but_is_no_alarm_even_alone_in_its_batch(prompts):
    found = distance(lambda batch, row: batch[row] == PROMPTS[0] and [1.0, 1.0], prompts)
    assert (found.error, found.unusual) == (0, {PROMPTS[0]: 1})


@pytest.mark.parametrize(
    "fault",
    [
        lambda batch, row: len(batch) == 1 and [1.0, 1.0],
        lambda batch, row: (len(batch), row) == (7, 6) and [1.0, 1.0],
        lambda batch, row: batch[row] in PROMPTS[:4] and [1.0, 1.0],
        lambda batch, row: batch[row] == PROMPTS[0] and [math.nan, 1.0],
    ],
    ids=["one graph", "one row", "most prompts", "one NaN"],
)
def test_a_fault_is_not_taken_for_an_unusual_prompt(fault):
    assert distance(fault).error >= 1


def test_steps_after_a_tie_do_not_count_and_nan_always_does():
    want = [[(1, [0.0, 2.0]), (2, [0.0, 2.0])]]
    assert largest_error([[(9, [0.0, 2.0]), (2, [5.0, 5.0])]], want) == 0
    assert largest_error([[(1, [0.0, 2.0]), (2, [1.0, 1.0])]], want) == 1
    assert largest_error([[(1, [math.nan, 2.0]), (2, [0.0, 2.0])]], want) == math.inf


def test_a_wrong_token_is_no_near_tie():
    sample = [1.0, -1.0] * 64
    want = [[(1, [*sample, 5.0])]]
    assert largest_error([[(2, [*sample, 5.01])]], want) < 0.01
    assert largest_error([[(2, [*sample, 7.0])]], want) > 0.2


def test_comparing_nothing_is_no_agreement():
    assert largest_error([[]], [[]]) == largest_error([], []) == math.inf


def test_a_nan_counts_in_a_prompt_that_stands_in():
    def logits_of(batch, row):
        return (batch[row] == PROMPTS[0] and [1.0, 1.0]) or (
            row == 1 and batch[row][0] >= 100 and [math.nan, 0]
        )

    assert distance(logits_of).error == math.inf


def test_a_batch_whose_tokens_all_part_at_once_was_not_followed():
    def answers(token):
        return lambda batch: [[(token if len(batch) == 1 else 1, [0.0, 2.0])] * 2 for _ in batch]

    batches = BATCHER.of_prompts(PROMPTS)
    found = LogitComparison(batches, answers(1), BATCHER.stand_ins, 0.2).distance(answers(9))
    assert (found.error, found.followed) == (0, set(batches[1:]))


def test_long_prefills_reach_each_compiled_size_and_spill_over_the_largest_step():
    batches = Batcher(range(100), 8, 4096, 2048).long_prefills([100, 5000])
    assert [sum(map(len, batch)) for batch in batches] == [65, 100, 260, 2049]
