import subprocess
import sys
import zipfile

import pytest

from tests.support.commands import ascend_compile
from tests.support.workloads import slow


def upstream(start, end, plugin, *flags):
    return ascend_compile("upstream", "--from", start, "--to", end, "--plugin", plugin, *flags)


def steps(done):
    return [(step["to"], len(step["findings"])) for step in done.json["steps"]]


def test_it_steps_through_the_final_releases_and_then_needs_no_index(index, plugin):
    done = upstream("1.0", "v1.2", plugin, "--json")
    assert (done.status, done.json["status"], steps(done)) == (1, "breaking", [("1.1", 0), ("1.2", 1)])
    for wheel in index.iterdir():
        wheel.unlink()
    text = upstream("1.0", "1.2", plugin).out
    assert (
        "| `1.1` to `1.2` | 1 | 0 |" in text and "`plugin/main.py:1`: import `vllm.old`: it is gone" in text
    )
    assert upstream("1.2", "1.2", plugin).status == 0


def test_a_summary_comes_first_and_stays_short(index, plugin):
    for i in range(30):
        (plugin / f"user_{i}.py").write_text("from vllm import old\n" * (1 + (i == 7)))
    whole, short = (upstream("1.0", "1.2", plugin, *flags) for flags in ([], ["--short"]))
    assert short.status == 1 and whole.out.startswith(short.out.rstrip()) and "user_29.py:1" in whole.out
    lines = short.out.splitlines()
    assert len(lines) < 25 and "Uses of vLLM that break: 32, in 31 files. To review: 0." in lines[2]
    assert "| `plugin/user_7.py` | 2 | `vllm.old` |" in lines and "And 21 more." in lines


def test_a_release_that_came_out_since_the_last_run_and_has_only_an_x86_wheel(index, plugin):
    later = (index / "vllm-1.1-py3-none-any.whl").rename(index.parent / "later")
    assert steps(upstream("1.0", "1.2", plugin, "--json")) == [("1.2", 1)]
    later.rename(index / "vllm-1.1-py3-none-manylinux_2_44_x86_64.whl")  # which fits no machine yet
    assert steps(upstream("1.0", "1.2", plugin, "--json")) == [("1.1", 0), ("1.2", 1)]


def test_a_yanked_release_can_be_named(index, plugin, tmp_path, monkeypatch):
    links = (
        f'<a href="{wheel.as_uri()}"{" data-yanked=broken" * ("-1.0-" in wheel.name)}>{wheel.name}</a>'
        for wheel in index.iterdir()
    )
    (page := tmp_path / "index.html").write_text("<!DOCTYPE html>" + "".join(links))
    monkeypatch.setenv("PIP_FIND_LINKS", str(page))
    assert steps(upstream("1.0", "1.2", plugin, "--json")) == [("1.1", 0), ("1.2", 1)]


def test_wheels_folders_and_refs(index, plugin, tmp_path):
    checkout, wheel = tmp_path / "checkout", index / "vllm-1.0-py3-none-any.whl"
    git = ["git", "-C", checkout, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for version in "1.0", "1.1", "1.2":
        zipfile.ZipFile(index / f"vllm-{version}-py3-none-any.whl").extractall(checkout)
        for command in ["init"], ["add", "."], ["commit", "-m", version], ["tag", f"v{version}"]:
            subprocess.run([*git, *command], check=True, capture_output=True)
    assert steps(upstream(f"{checkout}@v1.0", f"{checkout}@HEAD", plugin, "--json")) == [
        ("v1.1", 0),
        ("HEAD", 1),
    ]
    assert upstream(wheel, checkout, plugin).status == 1
    assert "reversed" in upstream(f"{checkout}@HEAD", f"{checkout}@HEAD~1", plugin).refusal()
    assert "no-such-ref" in upstream(wheel, f"{checkout}@no-such-ref", plugin).refusal()


def test_bad_input(index, plugin, tmp_path):
    assert "has no release 1.0.5; the nearest: 1.0, 1.1" in upstream("1.0.5", "1.2", plugin).refusal()
    assert "reversed" in upstream("1.2", "1.0", plugin).refusal()
    assert "there is no plugin" in upstream("1.0", "1.2", tmp_path / "absent").refusal()
    (cut := tmp_path / "cut.whl").write_bytes((index / "vllm-1.0-py3-none-any.whl").read_bytes()[:200])
    assert "cut.whl is damaged" in upstream(cut, "1.2", plugin).refusal()
    (plugin / "bad.py").write_text("\ndef (")
    assert "plugin/bad.py does not parse" in upstream("1.0", "1.2", plugin).refusal()


def test_a_wheel_cannot_write_outside_the_cache(index, plugin, tmp_path):
    with zipfile.ZipFile(index / "vllm-1.2-py3-none-any.whl", "a") as wheel:
        wheel.writestr("vllm/../../../../escaped.py", "")
    assert "not a sound wheel" in upstream("1.1", "1.2", plugin).refusal()
    assert not list(tmp_path.rglob("escaped.py"))


def test_run_tests_each_step_in_its_own_environment_and_resumes(index, plugin, tmp_path):
    (plugin / "main.py").write_text("")
    seen = tmp_path / "seen"
    version = "from importlib.metadata import version; print(version('vllm'))"
    command = f'python -c "{version}" >>{seen}; ! grep 1.2 {seen}'
    assert upstream("1.0", "1.1", plugin, "--run", command).status == 0
    done = upstream("1.0", "1.2", plugin, "--run", command, "--resume", "--json")
    assert [step["tests"]["status"] for step in done.json["steps"]] == [
        "passed",
        "failed",
    ] and done.status == 1
    assert seen.read_text().split() == ["1.1", "1.2"]


@slow
@pytest.mark.parametrize(
    ("start", "end", "plugin_version", "wanted"),
    [
        ("0.11.2", "0.12.0", "0.11.0", ["vllm.attention.AttentionType", "does not take `uniform_decode`"]),
        ("0.12.0", "0.13.0", "0.12.0rc1", ["`runtime_shape` is in the place of `compile_range`"]),
        (
            "0.13.0",
            "0.14.0",
            "0.13.0",
            [
                "init_cached_hf_modules",
                "utils.PAD_SLOT_ID",
                "abstract.AttentionBackend",
                "needs `kv_cache_config`",
            ],
        ),
        ("0.13.0", "0.13.0", "0.13.0", []),
    ],
)
def test_real_upgrades_of_vllm_ascend(tmp_path, start, end, plugin_version, wanted):
    download = [
        sys.executable,
        "-m",
        "pip",
        "download",
        "-q",
        "--no-deps",
        "--only-binary=:all:",
        "-d",
        tmp_path,
    ]
    subprocess.run([*download, f"vllm-ascend=={plugin_version}"], check=True)
    (step,) = upstream(start, end, next(tmp_path.glob("*.whl")), "--json").json["steps"]
    breaking = " ".join(
        f"{each['name']} {each['problem']}" for each in step["findings"] if each["grade"] == "breaking"
    )
    assert [text for text in wanted if text not in breaking] == [] and bool(step["findings"]) == bool(wanted)
    assert "utils.CommonAttentionMetadata" not in breaking
