"""From what the user typed to the releases of vLLM, and their source."""

import functools
import hashlib
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from packaging.version import InvalidVersion, Version

from ascend_compile.files import InputError, user_cache_dir, write_atomically
from ascend_compile.upstream.files import Files, from_archive, from_package, to_archive

# `python -m pip` would import from the working folder, and Python 3.10 has no -P.
_RUN_PIP = (
    "import sys; sys.path[:] = filter(None, sys.path); "
    "import runpy; runpy.run_module('pip', run_name='__main__')"
)
# We read only Python source, and every release has a wheel for this platform.
_FOR_X86 = [
    f"--platform={tag}_x86_64" for tag in ("manylinux2014", *(f"manylinux_2_{n}" for n in range(17, 45)))
]


@dataclass(frozen=True)
class Release:
    """One version of vLLM, and how to get its source."""

    label: str
    version: Version | None
    read: Callable[[], Files]
    requirement: str
    """What pip would install."""
    checkout: Path | None = None
    is_published: bool = False


def find_releases(start: str, end: str, direct: bool = False) -> list[Release]:
    """Both ends and, unless `direct`, each final release between that the index or a checkout has."""
    first, last = _release(start), _release(end)
    same_checkout = first.checkout if first.checkout == last.checkout else None
    if same_checkout:
        ahead, behind = map(
            int,
            _git(
                same_checkout, "rev-list", "--count", "--left-right", f"{_commit(first)}...{_commit(last)}"
            ).split(),
        )
        if ahead and not behind:
            raise InputError(f"the range is reversed: {first.label} comes after {last.label}")
    if not (first.version and last.version):
        return [first, last]
    low, high = Version(first.version.public), Version(last.version.public)
    if low > high:
        raise InputError(f"the range is reversed: {first.label} comes after {last.label}")
    if direct or low == high:
        known = {}
    elif same_checkout:
        known = {
            _version(tag): functools.partial(_from_git, same_checkout, tag)
            for tag in _git(same_checkout, "tag").decode().split()
        }
    elif first.is_published or last.is_published:
        known = {version: functools.partial(_published, version) for version in _published_versions()}
    else:
        known = {}
    between = sorted(v for v in known if v and low < v < high and not v.is_prerelease)
    return [first, *(known[version]() for version in between), last]


def _release(text: str) -> Release:
    path, (checkout, _, ref) = Path(text).expanduser(), text.rpartition("@")
    if (version := _version(text)) and not path.exists():
        release = _published(version)
        if not _cached(version).exists() and version not in (versions := _published_versions()):
            try:
                release.read()  # the index does not list a yanked release, but gives it when asked by number
            except InputError as error:
                nearest = [
                    *sorted(v for v in versions if v < version)[-1:],
                    *sorted(v for v in versions if v > version)[:1],
                ]
                raise InputError(
                    f"vLLM has no release {text}; the nearest: {', '.join(map(str, nearest))}"
                ) from error
        return release
    if path.is_file():
        return _local(text, from_archive(path, text), path)
    if path.is_dir():
        package = path / "vllm" if (path / "vllm").is_dir() else path
        return _local(text, from_package(package, "vllm"), package.parent)
    if checkout and Path(checkout).expanduser().is_dir():
        return _from_git(Path(checkout).expanduser().resolve(), ref)
    raise InputError(f"{text} is not a version, a wheel, a source folder or CHECKOUT@REF")


def _local(text: str, files: Files, path: Path) -> Release:
    if "vllm/__init__.py" not in files:
        raise InputError(f"{text} does not hold the package vllm")
    metadata = (content for name, content in files.items() if re.fullmatch(r"vllm-[^/]*/METADATA", name))
    texts = b"\n".join(
        [*metadata, *(files.get(f"vllm/{name}.py", b"") for name in ("_version", "version", "__init__"))]
    )
    found = re.search(rb"^(?:Version: |__version__ = (?:version = )?['\"])([\w.+!]+)", texts, re.MULTILINE)
    version = _version(found[1].decode()) if found else None
    return Release(str(version or text), version, lambda: files, str(path.resolve()))


def _from_git(checkout: Path, ref: str) -> Release:
    commit = _git(checkout, "rev-parse", "--verify", "--end-of-options", f"{ref}^{{commit}}").decode().strip()
    described = _git(
        checkout, "describe", "--tags", "--long", "--always", "--match=v[0-9]*", "--match=[0-9]*", commit
    )
    tag, distance, _ = ["", "", *described.decode().strip().rsplit("-", 2)][-3:]
    if (version := _version(tag)) and distance != "0":  # as vLLM's own build numbers it
        version = Version(f"{version.major}.{version.minor}.{version.micro + 1}.dev{distance}")

    def read() -> Files:
        return from_archive(_git(checkout, "archive", "--format=zip", "-0", commit, "vllm"), ref)

    return Release(ref, version, read, f"git+{checkout.as_uri()}@{commit}", checkout)


def _commit(release: Release) -> str:
    return release.requirement.rpartition("@")[2]


def _published(version: Version) -> Release:
    def read() -> Files:
        if (cached := _cached(version)).exists():
            try:
                return from_archive(cached, str(cached))
            except InputError as error:
                print(f"Fetching it again, because {error}", file=sys.stderr)
        with tempfile.TemporaryDirectory() as folder:
            # A source distribution would be built, which runs its code.
            _pip(
                "download",
                "--no-deps",
                "--only-binary=:all:",
                "--ignore-requires-python",
                "--dest",
                folder,
                f"vllm=={version}",
            )
            files = from_archive(next(Path(folder).glob("*.whl")), f"the wheel of vLLM {version}")
        _remember(cached, to_archive(files))
        return files

    return Release(str(version), version, read, f"vllm=={version}", is_published=True)


def _published_versions() -> list[Version]:
    cached = _cache() / "versions.txt"
    try:
        listing = _pip(
            "index", "versions", "--pre", "--only-binary=:all:", "--ignore-requires-python", "vllm"
        )
        _remember(cached, text := listing.partition("Available versions:")[2].partition("\n")[0])
    except InputError as error:
        if not cached.exists():
            raise
        print(f"Using the last list of releases, which may lack new ones, because {error}", file=sys.stderr)
        text = cached.read_text()
    return list(filter(None, map(_version, text.split(","))))


def _cache() -> Path:
    """The cache folder of this index, since another may have other wheels under the same numbers."""
    index = [os.environ.get(f"PIP_{name}") for name in ("INDEX_URL", "FIND_LINKS")]
    return user_cache_dir() / "upstream" / hashlib.sha256(repr(index).encode()).hexdigest()[:8]


def _cached(version: Version) -> Path:
    return _cache() / f"vllm-{version}.zip"


def _remember(path: Path, content: str | bytes) -> None:
    try:
        write_atomically(path, content)
    except OSError as error:
        print(f"The cache cannot be written, so the next run fetches this again: {error}", file=sys.stderr)


def _version(text: str) -> Version | None:
    try:
        return Version(text)
    except InvalidVersion:
        return None


def _pip(*arguments: str) -> str:
    return _output(
        f"pip {arguments[0]} {arguments[-1]}",
        sys.executable,
        "-c",
        _RUN_PIP,
        *arguments[:-1],
        *_FOR_X86,
        arguments[-1],
    ).decode()


def _git(checkout: Path, *arguments: str) -> bytes:
    return _output(
        f"git {arguments[0]} {arguments[-1]} in {checkout}", "git", "-C", str(checkout), *arguments
    )


def _output(what: str, *command: str) -> bytes:
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)
    except OSError as error:
        raise InputError(f"{what} cannot run: {error}") from error
    if done.returncode:
        lines = [
            line
            for line in done.stderr.decode(errors="replace").splitlines()
            if line and "[notice]" not in line
        ]
        raise InputError(f"{what} failed: {''.join(lines[-1:])}")
    return done.stdout
