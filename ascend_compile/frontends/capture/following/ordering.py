"""Notices that a forward orders its streams by a call that we do not see.

Steps are put off until the next fence, so they would slip behind such a call.
"""

from collections import defaultdict
from collections.abc import Collection

from ascend_compile.graph_capture.errors import CaptureError, model_line


class Ordering:
    """The storages that each stream's steps have used since the last call that we saw order streams."""

    def __init__(self) -> None:
        self._reads: dict[int, set[int]] = defaultdict(set)
        self._writes: dict[int, set[int]] = defaultdict(set)
        self._unexplained: str | None = None

    def note_call(self) -> None:
        self._reads.clear()
        self._writes.clear()

    def note_use(self, stream: int, reads: Collection[int], writes: Collection[int]) -> None:
        for other in self._writes.keys() - {stream}:
            if not (
                self._writes[other].isdisjoint([*reads, *writes]) and self._reads[other].isdisjoint(writes)
            ):
                self._unexplained = self._unexplained or f"{model_line()} uses another stream's tensor"

    def note_step(self, stream: int, reads: Collection[int], writes: Collection[int]) -> None:
        self.note_use(stream, reads, writes)
        self._reads[stream].update(reads)
        self._writes[stream].update(writes)

    def finish(self) -> None:
        """Raises only now, so that this rank has made the same collective calls as the others."""
        if self._writes.keys() - {0}:
            self._unexplained = self._unexplained or "the forward leaves work on another stream"
        if self._unexplained:
            raise CaptureError(f"{self._unexplained}, and we saw no call that orders the two streams")
