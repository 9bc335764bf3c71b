"""Python source, held in memory by its path. No archive is ever unpacked, so none can write anywhere."""

import io
import zipfile
import zlib
from pathlib import Path, PurePosixPath

from ascend_compile.files import InputError

Files = dict[str, bytes]
_MOST_BYTES = 512 << 20
_NOT_THE_PLUGIN = {"benchmarks", "build", "docs", "examples", "scripts", "test", "tests", "tools", "vllm"}


def from_archive(archive: Path | bytes, label: str) -> Files:
    try:
        with zipfile.ZipFile(io.BytesIO(archive) if isinstance(archive, bytes) else archive) as opened:
            for path in map(PurePosixPath, opened.namelist()):
                if path.is_absolute() or ".." in path.parts:
                    raise InputError(f"{label} is not a sound wheel: it holds the path {path}")
            wanted = [item for item in opened.infolist() if item.filename.endswith((".py", "/METADATA"))]
            if sum(item.file_size for item in wanted) > _MOST_BYTES:
                raise InputError(f"{label} holds more than {_MOST_BYTES >> 20} MiB of source")
            return {item.filename: opened.read(item) for item in wanted}
    except (OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{label} is damaged, or is not a wheel: {error}") from error


def to_archive(files: Files) -> bytes:
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def from_package(folder: Path, name: str | None = None) -> Files:
    try:
        found = {path.relative_to(folder): path for path in sorted(folder.rglob("*.py"))}
        return {
            f"{name or folder.name}/{inner.as_posix()}": path.read_bytes()
            for inner, path in found.items()
            if not any(part.startswith(".") for part in inner.parts)
        }
    except OSError as error:
        raise InputError(f"cannot read {folder}: {error}") from error


def read_plugin(path: Path) -> Files:
    """`path` is a package, a project that holds packages, one module, or a wheel."""
    if not path.exists():
        raise InputError(f"there is no plugin at {path}")
    if path.is_file():
        files = {path.name: path.read_bytes()} if path.suffix == ".py" else from_archive(path, str(path))
    elif (path / "__init__.py").exists():
        files = from_package(path)
    else:
        packages = [init.parent for init in (*path.glob("*/__init__.py"), *path.glob("src/*/__init__.py"))]
        wanted = [package for package in sorted(packages) if package.name not in _NOT_THE_PLUGIN]
        files = {name: text for package in wanted or [path] for name, text in from_package(package).items()}
    if not (files := {name: text for name, text in files.items() if name.endswith(".py")}):
        raise InputError(f"{path} holds no Python source")
    return files
