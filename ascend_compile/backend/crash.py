"""What is kept when a pass crashes."""

import json
import traceback
import uuid
from typing import Any

from ascend_compile.backend.catalogue import catalogue
from ascend_compile.backend.job import Job
from ascend_compile.backend.pipeline import PassCrash
from ascend_compile.files import user_cache_dir, write_atomically
from ascend_compile.options import Options


class CompilerError(RuntimeError):
    """A pass crashed. The message says where the evidence was saved."""


def save_crash(crash: PassCrash, job: Job, options: Options, context: dict[str, Any]) -> CompilerError:
    """The error to raise, which says where the graph and the options went."""
    folder = (options.dump_dir or user_cache_dir()) / f"crash_{uuid.uuid4().hex[:8]}"
    facts = {"format": 1, "pass": crash.name, "options": options.as_json(), **context}
    try:
        write_atomically(folder / "options.json", json.dumps(facts, indent=1))
        write_atomically(folder / "dynamo_graph.py", job.dynamo.graph.python_code("self", verbose=True).src)
        write_atomically(folder / "graph_at_crash.txt", str(crash.graph))
        write_atomically(folder / "traceback.txt", "".join(traceback.format_exception(crash.__cause__)))
        where = f"The graph and the options are in {folder}."
    except OSError as error:
        where = f"The graph could not be saved: {error}."
    way_round = f" The option disable={crash.name} leaves it out." if crash.name in catalogue().levels else ""
    return CompilerError(f"The pass {crash.name} crashed with {crash.__cause__!r}. {where}{way_round}")
