"""`estimate`, and what `dump`, `diff` and `bench` take from it, on the stand-in NPUs."""

import contextlib
import json
import shlex
from collections import Counter

import psutil
import pytest

from ascend_compile.platform.commands.weightless.question import Question
from ascend_compile.report import Report
from tests.support.commands import ascend_compile
from tests.support.compiling import Outcome
from tests.support.workloads import slow
from tools.estimate_fleet import DEPLOYMENTS, launches_in_the_readme, steps_of
from tools.forked import ForkedError, private_vllm_cache, run_forked
from tools.null_npu.checkpoints import write_checkpoint
from tools.null_npu.engine import SERVER_FLAGS, run_engine
from tools.null_npu.families import FAMILIES, write_config
from tools.null_npu.models import FLEET, fleet_folder, write_model

DENSE_THEN_EXPERTS = {"num_hidden_layers": 7, "first_k_dense_replace": 2}
HYBRID = {"num_hidden_layers": 10, "layer_types": ["linear_attention", "full_attention"] * 5}


def _count(model, flags, question, scratch):
    from ascend_compile.platform.commands.weightless.estimate import CountedEngine

    engine = CountedEngine(str(model), flags, question, scratch)
    return engine.steps()[8], engine.describe()


def count(folder, model, *flags, choice="auto", **question):
    question = Question("A2", [8], 256, **question)
    env = {"ASCEND_COMPILE": choice, "VLLM_CACHE_ROOT": private_vllm_cache(folder / "cache")}
    return run_forked(_count, model, ["--max-num-seqs=8", *flags], question, folder, env=env).result


def as_flags(engine_args):
    return [
        f"--{name.replace('_', '-')}" + ("" if value is True else f"={json.dumps(value).strip(chr(34))}")
        for name, value in engine_args.items()
    ]


@pytest.mark.parametrize(
    ("name", "config", "flags"),
    [
        ("deepseek-v3", DENSE_THEN_EXPERTS, ["-dp=2", "-tp=2", "-ep", "-cc.cudagraph_mode=FULL_DECODE_ONLY"]),
        pytest.param("qwen3-next", HYBRID, [], marks=slow),
        pytest.param("gemma3", {"num_hidden_layers": 19}, ["-cc.cudagraph_mode=PIECEWISE"], marks=slow),
    ],
)
def test_one_layer_of_each_kind_gives_what_all_layers_do(tmp_path, name, config, flags):
    model = write_model(name, tmp_path / "model", **config)
    (short, facts), (whole, _) = (count(tmp_path, model, *flags, runs_all_layers=x) for x in (False, True))
    assert facts.layers_run < facts.layers == config["num_hidden_layers"]
    assert Counter({k: part.launches for k, part in short.kernels.items()}) == Counter(
        {k: part.launches for k, part in whole.kernels.items()}
    )
    assert short.step_us == pytest.approx(whole.step_us, rel=1e-3)


def test_three_draft_tokens_are_counted(tmp_path):
    model = write_model("deepseek-v3", tmp_path / "model", num_nextn_predict_layers=1)
    step, facts = count(
        tmp_path, model, '--speculative-config={"method": "mtp", "num_speculative_tokens": 3}'
    )
    assert facts.tokens_per_request == 4 and step.launches > 0


@slow
def test_a_second_nodes_whole_command_gives_a_table(tmp_path):
    command = f"""vllm serve {write_model("deepseek-v3", tmp_path / "model", num_nextn_predict_layers=1)}
        --host 127.0.0.1 --port 8000 --headless --served-model-name a --max-num-seqs 16 -tp 2 -ep
        --data-parallel-size 4 --data-parallel-start-rank 2 --data-parallel-size-local 2
        --reasoning-parser deepseek_r1 --tool-call-parser hermes --enable-auto-tool-choice
        --model-loader-extra-config '{{"enable_multithread_load": true}}' -cc.cudagraph_mode=FULL_DECODE_ONLY
        --additional-config '{{"multistream_overlap_shared_expert": true}}'
        --speculative-config '{{"num_speculative_tokens": 3, "method": "mtp", "enforce_eager": true}}'"""
    done = ascend_compile("estimate", *shlex.split(command), "--batches=8")
    assert done.status == 0 and "on each of 8 NPUs" in done.out, done.err
    (note,) = (line for line in done.out.splitlines() if line.startswith("skipped flags"))
    assert "--data-parallel-start-rank" in note and "--reasoning-parser" in note


@slow
def test_one_process_counts_what_the_first_of_two_real_ranks_captures(tmp_path):
    model = write_model("qwen3-moe", tmp_path / "model")
    step, _ = count(tmp_path, model, "-tp=2", "-ep", choice="off")
    real = run_engine(
        tmp_path / "real",
        model,
        {"ASCEND_COMPILE": "off"},
        tensor_parallel_size=2,
        enable_expert_parallel=True,
    )
    assert step.replayed == len(real.log.largest_full_graph()) < step.launches


@slow
def test_the_largest_model_takes_under_six_gigabytes_and_leaves_no_file(tmp_path):
    model, served = (
        write_config(FAMILIES["glm-5.2"].real(), tmp_path / "model"),
        DEPLOYMENTS["glm-5.2"].served,
    )
    flags = shlex.join([*served.flags, f"--scheme={served.scheme}"])
    (cwd := tmp_path / "cwd").mkdir()
    with (tmp_path / "out").open("w") as out:
        command = psutil.Popen(
            ["ascend-compile", "estimate", model, *shlex.split(flags), "--json"], stdout=out, cwd=cwd
        )
    peak = 0
    while command.poll() is None:
        with contextlib.suppress(psutil.NoSuchProcess):
            peak = max(peak, sum(each.memory_info().rss for each in (command, *command.children(True))))
        with contextlib.suppress(psutil.TimeoutExpired):
            command.wait(0.2)
    print(f"peak {peak / 1e9:.2f} GB")
    result = json.loads((tmp_path / "out").read_text())
    assert peak < 6e9 and not list(cwd.iterdir())
    assert [batch["tokens"] for batch in result["batches"]] == [4, 32, 128, 256]
    for batch in result["batches"]:
        theirs, ours = batch["baseline"], batch["ours"]
        assert ours["launches"] <= theirs["launches"] and ours["kinds"]["experts"]["launches"] >= 58
        assert ours["range_us"][0] < ours["step_us"] < ours["range_us"][1]


@slow
@pytest.mark.parametrize("name", DEPLOYMENTS)
def test_the_readmes_launches(tmp_path, name):
    assert [step.launches for step, _ in steps_of(name, tmp_path)] == launches_in_the_readme(name)


def test_a_scheme_stands_for_the_description_that_a_config_lacks(tmp_path):
    described, plain = (write_model(name, tmp_path / name) for name in ("qwen3-w8a8-dynamic", "qwen3"))
    with pytest.raises(ForkedError, match="name the scheme with --scheme"):
        count(tmp_path, plain, "--quantization=ascend")
    (want, _), (got, facts) = (
        count(tmp_path, described, choice="off"),
        count(tmp_path, plain, choice="off", scheme="W8A8_DYNAMIC"),
    )
    assert got.kernels == want.kernels and got.kinds["int8 matmul"].launches == 12
    assert [each.name for each in facts.ignored] == ["scheme"]


def test_a_data_parallel_decode_node_keeps_its_role_without_a_peer(tmp_path):
    flags = (
        '--kv-transfer-config={"kv_connector": "MooncakeConnectorV1", "kv_role": "kv_consumer"}',
        '--additional-config={"scheduler_config": {"recompute_scheduler_enable": true}}',
        "-dp=2",
    )
    step, facts = count(tmp_path, write_model("qwen3-moe", tmp_path / "model"), *flags)
    assert step.replayed > 0 and [each.name for each in facts.ignored] == ["kv_connector"]


@slow
def test_what_the_stand_in_lacks_is_not_blamed_on_vllm_ascend(tmp_path):
    planted = "--worker-extension-cls=tests.planted.unknown_kernel.Extension"
    done = ascend_compile("estimate", write_model("qwen3", tmp_path / "model"), planted, "--batches=1")
    assert "our stand-in for the NPU cannot play" in done.refusal() and "no_such_kernel" in done.err
    assert "vllm-ascend" not in done.err.splitlines()[-1]


@slow
@pytest.mark.parametrize("name", FLEET)
def test_every_config_of_the_fleet_gets_a_dump_that_counts_against_stock(tmp_path, name):
    done = ascend_compile(
        "dump", fleet_folder(name), *as_flags(FLEET[name]), "--target=A2", "--out", tmp_path
    )
    assert done.status == 0 and "times are estimates" in done.out, done.err
    report = Report.read(tmp_path / "report.json")
    (step,) = report.steps
    gains = report.count("fused", lambda remark: [] if remark.is_kept else [remark.rule])
    assert step.ours.launches <= step.baseline.launches and not report.caveat
    assert not gains or step.ours.launches < step.baseline.launches
    assert ascend_compile("diff", "stock", tmp_path).status == 0


@slow
def test_a_dump_of_stock_is_what_a_dump_of_ours_compares_itself_with(tmp_path):
    model = write_model("qwen3", tmp_path / "model")
    for choice in "off", "auto":
        assert ascend_compile("dump", model, "--out", tmp_path / choice, ASCEND_COMPILE=choice).status == 0
    named, implied = (
        ascend_compile("diff", a, tmp_path / "auto", "--json") for a in (tmp_path / "off", "stock")
    )
    assert named.json == implied.json and named.json["launches"][0] > named.json["launches"][1]
    assert ascend_compile("diff", tmp_path / "auto", tmp_path / "off").status == 1


@slow
def test_an_a3_takes_vllm_ascends_own_path_for_it(tmp_path):
    model = write_model("qwen3-moe", tmp_path / "model")
    result = ascend_compile("estimate", model, "--target=A3", "-tp=2", "-ep", "--batches=8", "--json").json
    # On two A2s, vllm-ascend gathers the tokens instead.
    assert any("Dispatch" in kernel for kernel in result["batches"][0]["baseline"]["kernels"])


@slow
def test_a_pooling_model_has_no_decode_step_but_still_gets_a_dump(tmp_path):
    model = write_model("qwen3", tmp_path / "model")
    done = ascend_compile(
        "dump", model, "--runner=pooling", "--skip-tokenizer-init", "--out", tmp_path / "dump"
    )
    assert done.status == 0 and "no decode step" in done.err and "qk_norm_rope" in done.out, done.err


@slow
def test_a_chip_that_the_stand_in_cannot_play_gets_a_preview(tmp_path):
    model = write_model("qwen3", tmp_path / "model")
    done = ascend_compile(
        "dump", model, "-O3", "--skip-tokenizer-init", "--target=310p", "--out", tmp_path / "dump"
    )
    assert done.status == 0 and "This is a preview" in done.out and "this chip is 310P" in done.out, done.err


@slow
@pytest.mark.parametrize(("chip", "fused", "pieces"), [("A2", 6, 8), ("A3", 0, 4)])
def test_an_opt_in_rule_gets_a_compile_range_only_where_it_can_fire(tmp_path, chip, fused, pieces):
    flags = f"--target={chip}", "-tp=2", "-cc.inductor_compile_config.ascend_compile.enable=matmul_all_reduce"
    model = write_model("qwen3-32b", tmp_path / "model")
    report = ascend_compile("dump", model, *flags, "--json", "--out", tmp_path / "dump").json
    assert (Outcome(report).fused["matmul_all_reduce"], report["pieces"]) == (fused, pieces)


def bench(folder, model, *flags, **env):
    return ascend_compile("bench", model, *SERVER_FLAGS[1:], "--starts=1", *flags, cwd=folder, **env)


@slow
def test_bench_on_the_simulated_npu_checks_logits_and_prints_the_estimate_beside_the_clock(tmp_path):
    model = write_checkpoint("qwen3", tmp_path / "model", num_hidden_layers=2)
    done = bench(tmp_path, model, "--only=O3", NULL_NPU_COMPUTE="1")
    assert done.status == 0 and "the simulated NPU" in done.out and "The estimate" in done.out, done.err
    result = json.loads(next(tmp_path.glob("bench_*.json")).read_text())
    (clock,), (_, low, high) = result["measures"]["decode_1"]["O3"], result["estimates"]["decode_1"]["O3"]
    assert low < clock < high and result["errors"]["O3"] < result["tolerance"]


@slow
def test_bench_fails_when_an_engine_dies_at_two_requests(tmp_path):
    flags = (
        "--load-format=dummy",
        "--only=O0",
        "--worker-extension-cls=tests.planted.dies_under_load.Extension",
    )
    done = bench(tmp_path, write_model("qwen3", tmp_path / "model"), *flags)
    assert done.status == 1 and "O0 started, but did not serve" in done.err and "a planted fault" in done.err
