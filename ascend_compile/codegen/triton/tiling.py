"""Chooses how a row program is cut to fit a unified buffer."""

import functools
from collections.abc import Iterable, Iterator
from dataclasses import replace

from ascend_compile.codegen.program import RowProgram
from ascend_compile.codegen.triton.blocks import writes_of
from ascend_compile.codegen.triton.source import Source, Tiling, write_source
from ascend_compile.ops.kernel import Declined

_TILES = (8192, 6144, 4096, 3072, 2048, 1024, 512, 256, 128, 64, 32)
_MOST_KEPT_TILES, _TOKENS_OF_A_TILE = 10, (4, 2)


@functools.lru_cache(maxsize=1024)
def source_of(program: RowProgram, buffer_bytes: int) -> Source:
    """With the largest tile that fits, and where possible so that no row is read twice."""
    writes = writes_of(program)

    def fitting(keeps_row: bool) -> Iterator[Source]:
        for elements in _TILES:
            source = write_source(program, writes, Tiling(elements, keeps_row))
            if keeps_row and source.tiles_reduced > _MOST_KEPT_TILES:
                return
            if source.buffer_bytes <= buffer_bytes:
                yield source

    if not (swept := next(fitting(keeps_row=False), None)):
        raise Declined("no tile of it fits the unified buffer")
    return swept if swept.tiles_reduced == 1 else next(fitting(keeps_row=True), swept)


@functools.lru_cache(maxsize=1024)
def tiled_source_of(program: RowProgram, buffer_bytes: int) -> Source | None:
    """The kernel for large batches, if the whole rows of several tokens fit. Its transfers are longer."""
    writes = writes_of(program)
    for tokens in _TOKENS_OF_A_TILE if not all(write.slot for write in writes) else ():
        source = write_source(program, writes, Tiling(_TILES[0], tokens=tokens))
        if not source.sweeps and source.buffer_bytes <= buffer_bytes:
            return source
    return None


def sources_of(program: RowProgram, buffer_bytes: int) -> list[Source]:
    """The kernel for any batch, and then any that the program has for large ones."""
    tiled = tiled_source_of(program, buffer_bytes) if program.takes_tiles else None
    return [source_of(replace(program, takes_tiles=False), buffer_bytes), *filter(None, [tiled])]


def module_of(sources: Iterable[Source]) -> str:
    functions = dict.fromkeys(source.text for source in sources)
    return "\n\n".join(["import triton\nimport triton.language as tl\n", *functions])
