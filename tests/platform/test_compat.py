import types
from pathlib import Path

import pytest

import ascend_compile
from ascend_compile.platform import compat, patching
from ascend_compile.upstream.files import read_plugin
from ascend_compile.upstream.releases import find_releases
from ascend_compile.upstream.steps import Reading
from tests.support.probing import folder_of


@pytest.mark.parametrize(
    "version",
    [
        "0.35.0",
        "0.35.2",
        "0.35.0rc1",
        "0.35.0.dev7",
        "0.35.0+cpu",
        "0.35.0.post1",
        "0.34.1.dev90+gabc.d20260101",
    ],
)
def test_every_kind_of_version_in_the_range_works_in_silence(version):
    assert (
        compat.obstacle("host", version)
        is compat.obstacle("ascend", version)
        is compat.caution(version)
        is None
    )


@pytest.mark.parametrize(
    "version", ["0.33.0", "0.36.0", "1.0.0rc1", "0.35.1.dev3", "0.1.dev9999+gabc", "dev"]
)
def test_an_untested_or_unnumbered_one_works_with_a_warning(version):
    assert compat.obstacle("ascend", version) is None and version in compat.caution(version)


def test_an_old_one_is_told_what_it_needs():
    assert "needs 0.23 or later" in compat.obstacle("ascend", "0.22.1")
    assert "needs 0.35 or later" in compat.obstacle("host", "0.23.0") and not compat.obstacle(
        "ascend", "0.23.0rc1"
    )


def passing_on(target):
    return patching.patch(target, "")(lambda original: lambda *args: original(*args))


def test_a_second_engine_does_not_stack_a_patch_on_the_first():
    owner = types.SimpleNamespace(call=lambda wrapper, name: name)
    patch = passing_on(":call")
    patching.apply([patch], to=owner)
    once = owner.call
    patching.apply([patch], to=owner)
    assert owner.call is once and once(owner, "asked") == "asked"


def test_patches_are_undone_when_one_of_them_fails():
    owner = types.SimpleNamespace(good=len, bad=len)
    both = [passing_on(":good"), patching.patch(":bad", "")(lambda original: original.gone)]
    with pytest.raises(AttributeError, match="gone"), patching.applied(both, to=owner):
        pass
    assert owner.good is len


def test_a_missing_patch_target_is_named():
    assert "has no attribute 'gone'" in patching.incompatibility([passing_on("json:gone")])


@pytest.mark.parametrize("version", compat.RUN_WITH)
def test_the_checker_finds_nothing_broken_in_us(version):
    """The host platform, the check of whole steps and `estimate` are for the newest release only."""
    release = (
        find_releases(version, version)[0]
        if version != compat.RUN_WITH[-1]
        else find_releases(*[str(folder_of("vllm"))] * 2)[0]
    )
    assert release.label == version
    uses = Reading(read_plugin(Path(ascend_compile.__file__).parent), release).uses
    newest_only = () if version == compat.RUN_WITH[-1] else ("/host/", "/step_check.py", "/lone_rank.py")
    broken = {
        place: use.problems for place, use in uses.items() if use.problems and (use.stands_alone or use.form)
    }
    assert len(uses) > 200
    assert {
        place: why for place, why in broken.items() if not any(part in place.file for part in newest_only)
    } == {}
