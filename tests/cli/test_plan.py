import json
import logging
from unittest.mock import ANY

import pytest

from ascend_compile.cli import main

CLEAN = "batch_size,count\n3,1200\n5,30\n17,400\n"
SCRAPE = """# HELP ascend_compile_batch_tokens Tokens in each step before padding.
# TYPE ascend_compile_batch_tokens histogram
ascend_compile_batch_tokens_bucket{le="3.0"} 1200.0
ascend_compile_batch_tokens_bucket{le="4.0"} 1200.0
ascend_compile_batch_tokens_bucket{le="5.0"} 1230.0
ascend_compile_batch_tokens_bucket{le="17.0"} 1630.0
ascend_compile_batch_tokens_bucket{le="+Inf"} 1630.0
"""
STOCK = "# TYPE vllm:iteration_tokens_total histogram\n" + "".join(
    f'vllm:iteration_tokens_total_bucket{{engine="{engine}",le="{bound}"}} {count}\n'
    for engine in (0, 1)
    for bound, count in {"1.0": 50, "8.0": 50, "16.0": 450, "1024.0": 450, "2048.0": 460, "+Inf": 461}.items()
)
SPECULATION = """vllm:spec_decode_num_drafts_total{engine="0"} 100.0
vllm:spec_decode_num_draft_tokens_total{engine="0"} 200.0
vllm:spec_decode_num_accepted_tokens_total{engine="0"} 50.0
vllm:spec_decode_num_accepted_tokens_per_pos_total{engine="0",position="0"} 40.0
vllm:spec_decode_num_accepted_tokens_per_pos_total{engine="0",position="1"} 10.0
"""
ANSWER = {
    "format": 1,
    "sizes": [3, 17],
    "steps": 1630,
    "before": {"sizes": 51, "padded_tokens": 4090, "waste": 4090 / 14640, "uncaptured_steps": 0},
    "after": {"sizes": 2, "padded_tokens": 360, "waste": 360 / 10910, "uncaptured_steps": 0},
    "flag": "-cc.prefill_cudagraph_capture_token_sizes='[3,17]' "
    "-cc.decode_cudagraph_capture_request_sizes='[3,17]'",
    "notes": [ANY],
}


@pytest.fixture
def plan(tmp_path, capsys):
    def plan(content, *flags):
        path = tmp_path / "traffic.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return main(["plan", str(path), "--budget", "2", *flags]), *capsys.readouterr()

    return plan


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        SCRAPE,
        STOCK + SCRAPE,
        SCRAPE.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        CLEAN.replace("1200", '"1,200"'),
        CLEAN.replace("1200", "1200.0"),
        CLEAN.replace("1200", "1.2E+03"),
        "# From Monday\n" + CLEAN,
        CLEAN + "\n,\nTotal,1630\n",
        CLEAN.replace("1200", "1000") + "count,batch_size\n200,3",
        CLEAN.encode("utf-16"),
        SCRAPE.replace("\n", "\r\n").encode("utf-16"),
        "   1200 3\n     30 5\n    400 17\n",
        "次数,批大小\n1200,3\n30,5\n400,17\n合计,1630\n".replace(",", "\N{FULLWIDTH COMMA}"),
        'sep=;\n"batch_size";"count"\n"3";"1200"\n"5";"30"\n"17";"400"\n',
        "| Batch size | Count |\n|---|---|\n| 3 | 1200 |\n| 5 | 30 |\n| 17 | 400 |\n",
        "  count  tokens\n   1200       3\n     30       5\n    400      17\n",
        ("Café\n2026-01-05\n" + CLEAN).encode("cp1252"),
        "Count,Batch Size\n1200,3\n30,5\n400,17\n",
        "note,batch_size,count\nnight,3,1200\n,5,30\nday,17,400\n",
    ],
)
def test_a_file_as_people_save_it_gives_the_clean_answer(plan, content):
    status, out, _ = plan(content, "--json")
    assert (status, json.loads(out)) == (0, ANSWER)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "no steps"),
        ("step,batch_size\n1001,8\n1002,8\n", "a row for each step"),
        ("tokens,request_id\n8,1\n8,2\n", "a row for each step"),
        ("timestamp,tokens\n1700000000,8\n", "a row for each step"),
        (CLEAN.replace("5,", "#REF!,"), "line 3: '#REF!'"),
        (CLEAN.replace("1200", "1,200"), "line 2 has more cells"),
        (CLEAN.replace("1200", "1.200"), "line 2: '1.200'"),
        (CLEAN.replace("30", "-30"), "line 3: '-30'"),
        (CLEAN.replace("5,", "0,"), "line 3: a batch has at least 1"),
        (CLEAN.replace("5,", "70000,"), "1 to 65536 tokens, not 70000"),
        ("1200,3\n30,5\n", "no header before line 1"),
        ("1 8\n2 8\n3 5\n", "no header"),
        ("1000001 8\n1000002 8\n", "no header"),
        ("8\n8\n5\n", "no header"),
        ("3,1200\nbatch_size,count\n5,30\n", "no header before line 1"),
        ("le,value\n3,1200\n5,1230\n17,1630\n", "cumulative"),
        ("batch_size,cumulative count\n3,1200\n5,1230\n", "cumulative"),
        ("steps,batch_size\n1,8\n2,8\n", "does not name one column of sizes and one of counts"),
        ("batch_size,latency_ms\n8,31\n8,29\n", "does not name"),
        ("tokens,batch_size,count\n8,4,100\n", "does not name"),
        ("Anzahl,Größe\n1200,3\n", "does not name"),
        ("次数,批大小\n1200,3\n".encode("gbk"), "not UTF-8"),
        ("INFO 12-01 10:00:10 [loggers.py:1] Engine 000: Running: 11 reqs\n", "--cudagraph-metrics"),
        ("batch_size,count\n600,5\n", "raise --max-size"),
        (
            "# HELP other x\nother 1\n",
            "no ascend_compile_batch_tokens or vllm:iteration_tokens_total histogram",
        ),
        (SCRAPE.rpartition("ascend")[0], "cut short"),
        (STOCK[:-60], "cut short"),
        (STOCK[:-4], "cut short"),
        (STOCK.replace("16.0", "nan"), "no usable bound"),
        (STOCK.replace(" 461", " NaN"), "malformed"),
        (STOCK + SPECULATION.replace("50.0", "-100"), "negative"),
        pytest.param(b"1,1\n" * (5 << 20), "larger than 16 MiB", id="huge"),
    ],
)
def test_bad_traffic_exits_2_with_its_cause(plan, content, cause):
    status, out, error = plan(content)
    assert (status, out) == (2, "") and cause in error


def test_a_missing_file_is_named(tmp_path, capsys):
    assert main(["plan", str(tmp_path / "absent.csv")]) == 2
    assert "absent.csv" in capsys.readouterr().err


def test_the_table_has_the_waste_of_captured_steps_only(plan):
    _, out, _ = plan(CLEAN + "900,7\n", "--multiple-of", "4", "--current", "32")
    assert [line.split() for line in out.splitlines()[3:5]] == [
        ["before", "1", "41610", "79.8%", "7"],
        ["after", "2", "2850", "21.3%", "7"],
    ]
    assert "token_sizes='[4,20]'" in out.splitlines()[-1] and "--draft-tokens" in out


def test_a_stock_servers_wide_buckets_are_spread_and_called_an_estimate(plan):
    result = json.loads(plan(STOCK, "--json", "--budget=3")[1])
    assert (result["sizes"], result["steps"], result["after"]["uncaptured_steps"]) == ([1, 12, 16], 922, 22)
    assert result["before"]["padded_tokens"] == 100 * sum(range(8)) and "estimates" in result["notes"][0]


def test_a_stock_server_counts_only_the_drafts_that_it_accepted(plan):
    """A request computes 3 tokens in a step, and gains 1.5."""
    result = json.loads(plan(STOCK + SPECULATION, "--json", "--decode-only")[1])
    assert result["sizes"][-1] == 33 and result["flag"].endswith(",11]'")


def test_decode_only_graphs_count_requests_and_cover_a_full_batch(plan):
    flags = "--json", "--decode-only", "--max-num-seqs=8", "--draft-tokens=1"
    result = json.loads(plan("size,count\n2,10\n6,100\n7,1000\n100,1000\n", *flags)[1])
    assert result["flag"] == (
        "-cc.cudagraph_mode=FULL_DECODE_ONLY -cc.decode_cudagraph_capture_request_sizes='[3,8]'"
    )
    assert result["before"] == {
        "sizes": 5,
        "padded_tokens": 200,
        "waste": 200 / 820,
        "uncaptured_steps": 2000,
    }
    assert result["notes"] == []
    assert "can be a decode step" in plan("size,count\n100,1\n", *flags)[2]


def test_no_decode_size_is_above_the_schedulers_limit(plan):
    assert json.loads(plan(CLEAN, "--json", "--max-num-seqs=8")[1])["flag"].endswith("request_sizes='[3,8]'")


def vllms_log(formatter):
    """Two engines log a table twice, as vLLM does every ten seconds."""
    from vllm.compilation.cuda_graph import CUDAGraphLogging, CUDAGraphStat
    from vllm.config import CUDAGraphMode

    lines = []

    def log(message):
        lines.append(formatter(logging.LogRecord("vllm", logging.INFO, "loggers.py", 1, message, (), None)))

    engines = [CUDAGraphLogging(CUDAGraphMode.FULL_DECODE_ONLY, [8, 16]) for _ in range(2)]
    for engine in engines * 2:
        for size, padded, mode, count in (11, 16, "FULL", 70), (5, 8, "FULL", 20), (27, 27, "NONE", 1):
            for _ in range(count):
                engine.observe(CUDAGraphStat(size, padded, padded - size, str(CUDAGraphMode[mode])))
        engine.log(log)
        log("Engine 000: Running: 11 reqs, Waiting: 0 reqs")
    return "\n".join(lines)


@pytest.mark.parametrize("style", ["NewLineFormatter", "ColoredFormatter", "json"])
def test_the_tables_that_vllm_logs_add_up(plan, style):
    from vllm.logging_utils import formatter

    form = "(APIServer pid=7) %(levelname)s %(asctime)s [%(fileinfo)s:%(lineno)d] %(message)s"
    log = vllms_log(
        (lambda record: json.dumps({"message": record.msg}))
        if style == "json"
        else getattr(formatter, style)(form, "%m-%d %H:%M:%S").format
    )
    result = json.loads(plan(log, "--json", "--budget=12", "--decode-only", "--max-num-seqs=32")[1])
    assert (result["sizes"], result["steps"]) == ([5, 11, 27, 32], 4 * 91)
    assert "cut short" in plan(log[: log.index("| 70") + 3])[2]
    assert "must have" in plan(log.replace("Num Paddings", "Requests"))[2]


def test_a_log_tells_the_draft_tokens(plan):
    from vllm.v1.spec_decode.metrics import SpecDecodingLogging, SpecDecodingStats

    lines, stats, drafts = (
        [vllms_log(lambda record: record.msg)],
        SpecDecodingStats.new(4),
        SpecDecodingLogging(),
    )
    stats.observe_draft_stats_per_req(4, 2, 4)
    drafts.observe(stats)
    drafts.log(lambda message, *values: lines.append(message % values))
    result = json.loads(plan("\n".join(lines), "--json", "--decode-only")[1])
    assert result["sizes"] == [5] and result["flag"].endswith("request_sizes='[1]'")
