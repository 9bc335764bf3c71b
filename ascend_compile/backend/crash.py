"""What is kept when the compiler crashes."""

import json
import traceback
import uuid
from collections.abc import Mapping

from ascend_compile.backend.pipeline import PassCrash
from ascend_compile.files import user_cache_dir, write_atomically
from ascend_compile.options import Options

SEND_THE_FOLDER = "Open an issue with that crash folder. The model runs without that pass, or else unfused."


class CompilerError(RuntimeError):
    """A graph could not be compiled, on this rank or another. The message says where the evidence is."""


def save_crash(
    error: Exception, sources: Mapping[str, str], options: Options, context: Mapping[str, object]
) -> str:
    """Saves a folder for a bug report, and says what happened. `sources` are files that show the input."""
    name, cause = (error.name, error.__cause__) if isinstance(error, PassCrash) else (None, error)
    facts = {"format": 1, "pass": name, "options": options.as_json(), **context}
    files = {
        **sources,
        **({"graph_at_crash.txt": str(error.graph)} if isinstance(error, PassCrash) else {}),
        "options.json": json.dumps(facts, indent=1),
        "traceback.txt": "".join(traceback.format_exception(cause)),
    }
    folder = (options.dump_dir or user_cache_dir()) / f"crash_{uuid.uuid4().hex[:8]}"
    try:
        for file, text in files.items():
            write_atomically(folder / file, text)
        where = f"The graph and the options are in {folder}"
    except OSError as failure:
        where = f"The graph could not be saved: {failure}"
    return f"{f'the pass {name}' if name else 'the compiler'} crashed with {cause!r}. {where}"
