"""The dump folder: the report, each stage as Python, Dynamo's decompiled code, and the page."""

import functools
import logging
import traceback
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from types import CodeType
from typing import Any

from ascend_compile.codegen.program import parse
from ascend_compile.codegen.triton.tiling import module_of, sources_of
from ascend_compile.report import Report
from ascend_compile.viewer.folder import Folder
from ascend_compile.viewer.history import STAGES, History, Piece
from ascend_compile.viewer.listing import as_python

logger = logging.getLogger(__name__)


class Dump:
    """Collects a model's pieces as they compile, and writes them to one folder."""

    def __init__(self, path: Path, report: Report) -> None:
        self.report, self.pieces = report, list[Piece]()
        self._folder = Folder(path)
        self._folder.clear()
        self._codes: set[CodeType] = set()
        self._layers: tuple[int, Any] = 0, []
        self._has_tools = all(map(find_spec, ("depyf", "pygraphviz")))
        if not self._has_tools:
            logger.warning("The dump has no page and no Dynamo code: install ascend-compile[tools] for them")

    def add(self, number: int, history: History, tokens: tuple[int, int] | None) -> None:
        if not any(piece.history is history for piece in self.pieces):
            for i, stage in enumerate(STAGES):
                self._folder.write_python(f"piece_{number}_{i}_{stage}.py", as_python(history, stage))
            if source := _kernels_in(history):
                self._folder.write_python(f"piece_{number}_{len(STAGES)}_kernels.py", source)
        self.pieces.append(Piece(number, history, tokens))
        if tokens == self.pieces[0].tokens:  # a step runs the pieces of one range
            self.report.launches.before += history.snapshots[0].launches
            self.report.launches.after += history.snapshots[-1].launches

    def noting_its_caller(self, compiled: Callable[..., object]) -> Callable[..., object]:
        """Wraps a compiled graph, to dump Dynamo's bytecode at the first call. None exists any earlier."""
        note = functools.cache(self._write_dynamo_code)

        def call(*args: object) -> Any:
            note()
            return compiled(*args)

        return call if self._has_tools else compiled

    def write(self) -> None:
        self.report.write(self._folder.path)
        if self._has_tools:
            from ascend_compile.viewer.page import draw_layers, render

            if self._layers[0] != len(self.pieces):
                self._layers = len(self.pieces), draw_layers(self.pieces)
            self._folder.write_page(render(self.report, self.pieces, self._layers[1]))

    def _write_dynamo_code(self) -> None:
        import depyf

        callers = (frame.f_code for frame, _ in traceback.walk_stack(None))
        code = next((c for c in callers if any(n.startswith("__compiled_fn") for n in c.co_names)), None)
        if code is None or code in self._codes:
            return
        name = f"dynamo_code_{len(self._codes)}.py"
        self._codes.add(code)
        try:
            self._folder.write_python(name, depyf.decompile(code))
        except depyf.decompiler.DecompilationError as error:
            logger.warning("The dump has no %s, because depyf cannot decompile it: %s", name, error)


def _kernels_in(history: History) -> str | None:
    fusions = (line.fusion for line in history.snapshots[-1].lines if line.fusion)
    kernels = [
        source
        for made in fusions
        if "program" in made
        for source in sources_of(parse(made["program"]), made["buffer_bytes"])
    ]
    return module_of(kernels) if kernels else None
