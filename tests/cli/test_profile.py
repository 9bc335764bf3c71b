"""`profile`, on files in the profiler's format whose right answers are known."""

import csv
import io
import json

import pytest

from ascend_compile.cli import main
from ascend_compile.profiles.factors import factors_of
from ascend_compile.profiles.reading import MOST_BYTES, read_profiles
from ascend_compile.timing.chips import CHIPS
from tests.support.commands import run
from tests.support.profiles import COLUMNS, row

LAYER = [
    ("aclnnMatmul_MatMulCommon_MatMulV2", 24.5, "12,2048;5120,2048", "12,5120"),
    ("split_qkv_rmsnorm_rope_kernel", 11.5),
    ("aclnnScatterPaKvCache_ScatterPaKvCache_ScatterPaKvCache", 4.25),
    ("FusedInferAttentionScore", 47.0),
    ("aclnnMatmul_MatMulCommon_MatMulV2", 21.0, "12,4096;2048,4096", "12,2048"),
    ("AddRmsNormBias", 4.0),
    ("MoeDistributeDispatchV2", 60.0, "12,2048"),
    ("aclnnGroupedMatmulV5_GroupedMatmul_GroupedMatmul", 75.0),
    ("hcom_allReduce__503_0_1", 20.0),
]


def rows(late_by=1500.0, layer=LAYER):
    """Two steps of four layers. In each step's first, dispatch waits for a rank that is late."""
    now, found = 1793871655180609.75, []
    for _ in range(2):
        launches = [
            ("aclnnAdd_AddAiCore_Add", 2.0),
            ("aclnnEmbedding_GatherV2AiCore_GatherV2", 4.0),
            *layer * 4,
        ]
        for i, (name, us, *shapes) in enumerate(launches):
            wait, us = (300.25 if i < 2 and found else 0.25), us + late_by * (i < 11 and "Dispatch" in name)
            found.append(row(name, now := now + wait, us, wait, 1 if i else 0, bool(i), *shapes))
            now += us
    return found


def text_of(table, columns=COLUMNS, **dialect):
    writer = csv.DictWriter(text := io.StringIO(), columns, extrasaction="ignore", **dialect)
    writer.writeheader()
    writer.writerows(table)
    return text.getvalue()


@pytest.fixture
def profile(tmp_path, capsys):
    def profile(content, *flags):
        (path := tmp_path / "kernel_details.csv").write_bytes(
            content.encode() if isinstance(content, str) else content
        )
        status = main(["profile", str(path), *flags])
        out, err = capsys.readouterr()
        return err if status else json.loads(out) if "--json" in flags else out

    return profile


def test_steps_layers_waits_and_the_saving(profile):
    found = profile(text_of(rows()), "--json")
    assert (found["format"], found["steps"], found["launches"], len(found["layer"])) == (1, 2, 76, len(LAYER))
    assert found["device_us"] == 8 * sum(us for _, us, *_ in LAYER) + 12 + 3000
    assert found["kinds"]["matmul"] == {"launches": 16, "us": 8 * 45.5}
    assert found["waiting_for_ranks"] == {"MoeDistributeDispatchV2": 3000, "HcclAllReduce": 0}
    assert (found["waiting_for_host_us"], found["outside_graphs"]) == (3 * 300.25, {"launches": 2, "us": 4})
    assert found["saving_us"] == 8 * 4.25
    assert [(each["rule"], each["is_modelled"]) for each in found["savings"]] == [
        ("fusion", False),
        ("prefetch", True),
    ]
    assert "MoeDistributeDispatchV2, waiting for other ranks" in profile(text_of(rows()))


def with_commas(table):
    return [
        {name: str(x).replace(".", ",") if "(us)" in name else x for name, x in each.items()}
        for each in table
    ]


def with_starts(form):
    return [each | {"Start Time(us)": form.format(float(each["Start Time(us)"]))} for each in rows()]


@pytest.mark.parametrize(
    "content",
    [
        text_of(rows()).encode("utf-8-sig") + b",,,,\r\n\r\n",
        text_of(with_starts("{:.5E}")),
        text_of(with_starts("{:.0f}"), quoting=csv.QUOTE_ALL),
        text_of(with_commas(rows()), delimiter=";"),
        text_of(rows(), delimiter="\t").encode("utf-16"),
        text_of(rows(), COLUMNS[::-1], lineterminator="\r"),
    ],
    ids=["bom", "exponents", "rounded", "semicolons", "unicode text", "reordered"],
)
def test_a_spreadsheets_copy_gives_the_same_answer(profile, content):
    assert profile(content, "--json") == profile(text_of(rows()), "--json")


def test_level_0_has_the_times_and_says_what_it_lacks(profile):
    text = text_of(
        [each | {"Type": "N/A"} for each in rows()], ["Name", "Type", "Start Time(us)", "Duration(us)"]
    )
    assert profile(text, "--json")["kinds"] == profile(text_of(rows()), "--json")["kinds"]
    assert "does not say what ran in graphs" in profile(text)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (text_of(rows())[:-40], "cut off or damaged at line 77"),
        ("Op,Count\nAdd,3\n", "it has no column 'name'"),
        (b"\x89PNG\r\n\x1a\n\0\0", "it is no kernel_details.csv"),
        ("", "it is no kernel_details.csv"),
        (text_of([]), "lists no kernel"),
        (text_of(rows()).replace(",24.5,", ",nan,"), "'nan' at line 4 is no time"),
        (text_of(rows()).replace(",24.5,", ',"24,500",'), "could be either of two numbers"),
    ],
    ids=lambda value: str(value)[-12:],
)
def test_a_bad_file_is_refused_with_its_cause(profile, content, cause):
    assert cause in profile(content)


def test_an_oversized_file_and_an_unanalysed_folder_are_refused(tmp_path, capsys):
    (tmp_path / "PROF_000001").mkdir()
    assert main(["profile", str(tmp_path)]) == 2 and "analyse(" in capsys.readouterr().err
    with (tmp_path / "kernel_details.csv").open("wb") as file:
        file.truncate(MOST_BYTES + 1)
    assert main(["profile", str(tmp_path)]) == 2 and "profile fewer steps" in capsys.readouterr().err


def test_a_folder_of_ranks_against_ours_needs_no_vllm(tmp_path):
    ours = [LAYER[0], ("norm_rope_cache_533e8332", 12.0), *LAYER[3:]]
    for name, table in {"stock/rank0": rows(), "stock/rank1": rows(0), "ours/rank0": rows(0, ours)}.items():
        (folder := tmp_path / f"{name}_ascend_pt/ASCEND_PROFILER_OUTPUT").mkdir(parents=True)
        (folder / "kernel_details.csv").write_text(text_of(table))
    code = "import sys; sys.modules['vllm'] = None; from ascend_compile.cli import main; sys.exit(main())"
    stock = run("python", "-c", code, "profile", "stock", "--json", cwd=tmp_path).json
    assert stock["name"] == "rank1_ascend_pt" and len(stock["ranks"]) == 2
    out = run("python", "-c", code, "profile", "ours", "--against=stock", "--out=page", cwd=tmp_path).out
    assert "runs ascend-compile already" in out and out.split("All kernels")[1].split()[4] == "-0.015"
    assert "norm_rope_cache_533e8332" in (tmp_path / "page/index.html").read_text()


def test_a_device_that_is_twice_as_slow_doubles_the_factors(tmp_path):
    def factors(slower):
        layer = [(name, slower * us, *shapes) for name, us, *shapes in LAYER]
        (path := tmp_path / "kernel_details.csv").write_text(text_of(rows(0, layer)))
        return factors_of(*read_profiles(path), CHIPS["A3"])

    assert 0.7 < factors(1)["matmul"] < 1.3 and factors(2) == {
        "matmul": pytest.approx(2 * factors(1)["matmul"], abs=0.01)
    }


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out.startswith("ascend-compile 0.")


def test_a_moe_layers_padding_and_its_gather_are_priced(profile):
    matmul = "aclnnGroupedMatmulV5_GroupedMatmul_GroupedMatmul", 40.0
    end = [("SwiGlu", 17.0), matmul, ("MoeDistributeCombineV2", 30.0), ("hcom_allGather__1_0_1", 22.0)]
    found = profile(text_of(rows(layer=[*LAYER[:-1], *end, LAYER[-1]])), "--json")
    saved = {each["rule"]: each["us"] / 8 for each in found["savings"]}
    assert saved["merge_collectives"] == 22 and 4 < saved["routed_rows"] < 8
