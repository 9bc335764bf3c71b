"""A dump's folder, which may also hold files that are not ours. Those are never replaced or deleted."""

import re
import tempfile
from pathlib import Path

from ascend_compile.files import InputError, write_atomically
from ascend_compile.report import Report

_MARK = "Written by ascend_compile. The next dump into this folder replaces it."
_NAMES = re.compile(r"index\.html|(piece_\d+_\d_[a-z]+|dynamo_code_\d+)\.py")


class Folder:
    """A dump's folder, in which we replace only files that we wrote."""

    def __init__(self, path: Path) -> None:
        """Raises InputError unless a dump can be written there with nothing lost."""
        self.path = path
        try:
            path.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=path).close()
            self._earlier = [file for file in path.iterdir() if _NAMES.fullmatch(file.name)]
            foreign = [file for file in self._earlier if not _is_marked(file)]
        except OSError as error:
            raise InputError(f"cannot write a dump to {path}: {error}") from error
        if foreign:
            raise InputError(
                f"{foreign[0]} is not from a dump, and one would replace it; choose another folder"
            )
        if (path / "report.json").exists():
            try:
                Report.read(path / "report.json")
            except InputError as error:
                raise InputError(f"{error}. A dump would replace it; choose another folder") from error

    def clear(self) -> None:
        for file in self._earlier:
            file.unlink(missing_ok=True)

    def write_python(self, name: str, text: str) -> None:
        write_atomically(self.path / name, f"# {_MARK}\n{text}")

    def write_page(self, html: str) -> None:
        write_atomically(self.path / "index.html", f"<!doctype html>\n<!-- {_MARK} -->\n{html}")


def _is_marked(path: Path) -> bool:
    with path.open("rb") as file:
        return _MARK.encode() in file.read(200)
