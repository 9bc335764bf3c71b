"""What a compiler has given up, and how the ranks come to give up the same."""

import json
import logging

from ascend_compile.checks.trial import Agree, gathered
from ascend_compile.report import Refusal

logger = logging.getLogger(__name__)


class Setbacks:
    """The kernels that may not be used and the passes that crashed, each with the reason.

    Each rank finds its own without a word to the others, because their graphs may differ.
    """

    def __init__(self) -> None:
        self.kernels: dict[str, Refusal] = {}
        self.passes: dict[str, Refusal] = {}
        self._shared: set[tuple[str, str]] = set()

    def share(self, agree: Agree) -> None:
        """Leaves every rank with the setbacks of all."""
        tables = {"kernel": self.kernels, "pass": self.passes}
        own = ([kind, name, why] for kind, table in tables.items() for name, why in table.items())
        untold = [each for each in own if (each[0], each[1]) not in self._shared]
        for text in gathered(agree, json.dumps(untold) if untold else None):
            for kind, name, why in json.loads(text):
                self._shared.add((kind, name))
                if name not in tables[kind]:
                    logger.warning("The %s %s is off, as it is on another rank: %s", kind, name, why[0])
                    tables[kind][name] = Refusal(*why)


def differs(agree: Agree, value: object) -> bool:
    """Whether any two ranks have different values."""
    return bool(agree(None if agree(repr(value)) == repr(value) else "differs"))
