import json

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
ANSWER = {
    "format": 1,
    "sizes": [3, 17],
    "steps": 1630,
    "before": {"sizes": 51, "padded_tokens": 4090, "waste": 4090 / 14640, "uncaptured_steps": 0},
    "after": {"sizes": 2, "padded_tokens": 360, "waste": 360 / 10910, "uncaptured_steps": 0},
    "flag": "-cc.cudagraph_capture_sizes='[3,17]'",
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
        "3,1000\n5,30\n17,400\n3,200",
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
        (CLEAN.replace("5,", "0,"), "line 3: a batch has 1 to"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        ("600,5\n", "raise --max-size"),
        ("# HELP other x\nother 1\n", "no ascend_compile_batch_tokens histogram"),
        (SCRAPE.rpartition("ascend")[0], "cut short"),
        pytest.param(b"1,1\n" * (5 << 20), "larger than 16 MiB", id="huge"),
    ],
)
def test_bad_traffic_exits_2_with_its_cause(plan, content, cause):
    status, out, error = plan(content)
    assert (status, out) == (2, "") and cause in error


def test_a_missing_file_is_named(tmp_path, capsys):
    assert main(["plan", str(tmp_path / "absent.csv")]) == 2
    assert "absent.csv" in capsys.readouterr().err


def test_the_table_has_the_waste_and_the_flag(plan):
    _, out, _ = plan(CLEAN + "900,7\n", "--multiple-of", "4", "--current", "32")
    advice = "Use this in place of your own capture sizes, since vLLM joins two lists:"
    assert [line.split() for line in out.splitlines()[3:]] == [
        ["before", "1", "41610", "71.2%", "7"],
        ["after", "2", "2850", "14.5%", "7"],
        [],
        advice.split(),
        ["-cc.cudagraph_capture_sizes='[4,20]'"],
    ]
