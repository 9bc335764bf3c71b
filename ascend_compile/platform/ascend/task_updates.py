"""Runs a capture's forward outside the graph, with the arguments that a replay gives its attention."""

import contextlib
from collections.abc import Callable, Iterator

from ascend_compile.platform.vllm_types import Method, TaskParameters, UpdatableGraph


class _Updated:
    """Stands where vllm-ascend expects the graph that it is capturing, and runs each task at once."""

    def __init__(self, metadata: object) -> None:
        self._metadata = metadata

    def register_task(self, operation: Method, kwargs: dict[str, object], provider: TaskParameters) -> None:
        updates = provider.resolve(self._metadata)
        operation(**{name: updates.get(name, value) for name, value in kwargs.items()})

    def get_capture_resource(
        self, key: object, factory: Callable[[], object], use_max_workspace: bool = False
    ) -> object:
        return factory()


@contextlib.contextmanager
def updating(metadata: object) -> Iterator[None]:
    from vllm_ascend.compilation.updatable_graph import _ACTIVE_GRAPH

    graph: UpdatableGraph = _Updated(metadata)
    token = _ACTIVE_GRAPH.set(graph)
    try:
        yield
    finally:
        _ACTIVE_GRAPH.reset(token)
