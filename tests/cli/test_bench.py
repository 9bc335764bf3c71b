import json
import math
from xml.etree import ElementTree

import pytest
import transformers

from ascend_compile.cli.bench.result import chart, print_result
from ascend_compile.cli.remote import Remote
from ascend_compile.platform.commands import bench_worker
from ascend_compile.tolerances import typical_error
from tests.support.commands import ascend_compile
from tests.support.engines import worker_of
from tests.support.workloads import QWEN3_MOE, serve, slow
from tools.host import write_tiny_model

RESULT = {
    "format": 1,
    "model": "<b>&",
    "machine": "host",
    "dtype": "bfloat16",
    "is_null": False,
    "baseline": "inductor",
    "tolerance": 0.2,
    "errors": {"O3": 0.3, "inductor": 0.01},
    "measures": {"decode_1": {"O3": [0.010, 0.020, 0.011], "inductor": [0.040, 0.080, 0.044]}},
}


def test_ratios_are_taken_round_by_round_and_changes_within_the_noise_are_marked(capsys):
    print_result(RESULT, {**RESULT, "measures": {"decode_1": {"O3": [0.022], "inductor": [0.04]}}})
    words = " ".join(capsys.readouterr().out.split())
    for wanted in "11.0 ms ±45% 44.0 ms ±45%", "0.3 WRONG 0.01", "batch 1 4.00 ±0%", "batch 1 -50% ~+10%":
        assert wanted in words


def test_one_sensitive_request_is_no_alarm_but_most_of_a_batch_or_one_nan_is():
    right, wrong, nan = ([(1, logits)] for logits in ([0.0, 2.0], [1.0, 1.0], [math.nan, 2.0]))
    assert [
        typical_error([right, *rest], [right] * 3) for rest in ([right, wrong], [wrong, wrong], [right, nan])
    ] == [0, 1, math.inf]


@slow
def test_no_batch_size_is_judged_by_one_request(tmp_path):
    model = str(write_tiny_model("qwen3", tmp_path / "model"))
    with Remote("bench:BenchedEngine", model, ["--skip-tokenizer-init"], 0, {}, None) as engine:
        samples = engine.call("sample_logits")
    for requests in samples:
        sensitive = [(token, logits[::-1]) for token, logits in requests[0]]
        assert typical_error([sensitive, *requests[1:]], requests) == 0
    assert len(samples) == 3


def test_a_models_name_stays_text_in_the_chart():
    assert "<b>& on host" in "".join(ElementTree.fromstring(chart(RESULT)).itertext())


@pytest.mark.parametrize(
    ("content", "cause"), [({"format": 2}, "in format 2"), ({"format": 1}, "not a whole")]
)
def test_a_bad_earlier_result_is_refused_before_the_run(tmp_path, content, cause):
    (tmp_path / "old.json").write_text(json.dumps(content))
    assert cause in ascend_compile("bench", "any", "--compare", tmp_path / "old.json").refusal()


@slow
def test_a_wrong_contender_is_a_finding_and_the_result_is_saved(tmp_path):
    flags = ["--skip-tokenizer-init", "--worker-extension-cls=tests.planted.stale_graph.Extension"]
    flags += ["--only=O3,no-graphs", "--rounds=2", "--starts=1", "--out", tmp_path]
    flags += ["-cc.cudagraph_capture_sizes=[4,32]"]
    done = ascend_compile("bench", write_tiny_model("qwen3", tmp_path / "model"), "--dtype=float32", *flags)
    (saved,) = tmp_path.glob("bench_*.json")
    result = json.loads(saved.read_text())
    assert done.status == 1 and "times the floor" in done.out and saved.with_suffix(".svg").exists()
    assert {name: error > 1e-3 for name, error in result["errors"].items()} == {
        "O0": False,
        "O3": True,
        "no-graphs": False,
    }
    assert len(result["measures"]["decode_32"]["O3"]) == 2 and result["measures"]["warm_start"].keys() == {
        "O0",
        "O3",
    }


def floor_of(llm):
    worker = worker_of(llm)
    read = bench_worker.weights_of_one_token(worker.get_model())
    sizes = [sum(weight.numel() for weight in each) for each in (worker.get_model().parameters(), read)]
    return sizes, bench_worker.seconds_to_read_the_weights(worker)


@slow
def test_the_floor_leaves_out_the_embeddings_and_the_experts_that_a_token_does_not_pick(tmp_path):
    model = write_tiny_model("qwen3_moe", tmp_path / "model", **QWEN3_MOE)
    (stored, read), seconds = serve(tmp_path, model, 0, floor_of).result
    config = transformers.AutoConfig.from_pretrained(model)
    unpicked = config.num_hidden_layers * (config.num_experts - config.num_experts_per_tok)
    assert stored - read == config.hidden_size * (
        config.vocab_size + unpicked * 3 * config.moe_intermediate_size
    )
    assert seconds > 0
