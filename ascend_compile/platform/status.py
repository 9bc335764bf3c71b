"""What a worker tells the API server for `/metrics`. vLLM's own statistics have no room for it."""

import atexit
import dataclasses
import json
import logging
from pathlib import Path

from ascend_compile.files import InputError, as_type, read_versioned, user_cache_dir, write_atomically
from ascend_compile.platform.vllm_types import VllmConfig

logger = logging.getLogger(__name__)

FORMAT = 1


@dataclasses.dataclass(frozen=True)
class EngineStatus:
    """It goes through a file, so the API server hears only of the engines on its own node."""

    version: str
    device: str
    level: int
    rules_off: int
    recaptures: int

    def write(self, vllm_config: VllmConfig) -> None:
        path = _path(vllm_config, vllm_config.parallel_config.data_parallel_index)
        if not path.exists():
            atexit.register(path.unlink, missing_ok=True)
        try:
            write_atomically(path, json.dumps({"format": FORMAT, **dataclasses.asdict(self)}))
        except OSError as error:
            logger.warning("/metrics will lack ascend_compile_info, because %s", error)

    @classmethod
    def read(cls, vllm_config: VllmConfig, engine: int) -> "EngineStatus | None":
        try:
            return as_type(cls, read_versioned(_path(vllm_config, engine), "status", FORMAT), "the status")
        except InputError:  # the engine is on another node, or has ended
            return None


def _path(vllm_config: VllmConfig, engine: int) -> Path:
    return user_cache_dir() / "engines" / f"{vllm_config.instance_id}-{engine}.json"
