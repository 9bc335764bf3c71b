import textwrap
import zipfile

import pytest

from ascend_compile.upstream.releases import Release, _version
from ascend_compile.upstream.steps import Reading


def as_files(modules, package):
    files = {f"{package}/{name}.py": textwrap.dedent(text).encode() for name, text in modules.items()}
    return {f"{package}/__init__.py": b"", **files}


@pytest.fixture
def findings():
    """Of a one-module plugin, over releases 1.0, 2.0 and so on, each given as its modules."""

    def findings(plugin, *releases, grade="breaking"):
        files, earlier, found = (
            as_files(plugin if isinstance(plugin, dict) else {"main": plugin}, "plugin"),
            None,
            [],
        )
        for i, modules in enumerate(releases, 1):
            release = Release(
                f"{i}.0", _version(f"{i}.0"), lambda modules=modules: as_files(modules, "vllm"), ""
            )
            reading = Reading(files, release, earlier)
            found += reading.findings_since(earlier) if earlier else []
            earlier = reading
        return [finding for finding in found if finding.grade == grade]

    return findings


@pytest.fixture
def index(tmp_path, monkeypatch):
    """Wheels that pip is configured to use. Release 1.2 drops `old`. Importing any of them fails."""
    (folder := tmp_path / "index").mkdir()
    for version in "1.0", "1.1", "1.2rc1", "1.2":
        with zipfile.ZipFile(folder / f"vllm-{version}-py3-none-any.whl", "w") as wheel:
            wheel.writestr(
                "vllm/__init__.py", "raise SystemExit('imported')\n" + "old = 1\n" * (version < "1.2")
            )
            info = f"vllm-{version}.dist-info"
            wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: vllm\nVersion: {version}\n")
            wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
            wheel.writestr(f"{info}/RECORD", "")
    for name, value in {
        "PIP_NO_INDEX": "1",
        "PIP_FIND_LINKS": folder,
        "XDG_CACHE_HOME": tmp_path / "cache",
    }.items():
        monkeypatch.setenv(name, str(value))
    return folder


@pytest.fixture
def plugin(tmp_path):
    (folder := tmp_path / "plugin").mkdir()
    (folder / "__init__.py").write_text("raise SystemExit('imported')\n")
    (folder / "main.py").write_text("from vllm import old\n")
    return folder
