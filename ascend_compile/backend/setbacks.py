"""What a compiler has given up, and how the ranks come to give up the same."""

import json
import logging

from ascend_compile.checks.trial import Agree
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

    def share(self, agree: Agree) -> set[str]:
        """Leaves every rank with the setbacks of all, and returns the kernels that are news to this one.

        However much each has to tell, all ranks call `agree` equally often.
        """
        tables, news = {"kernel": self.kernels, "pass": self.passes}, set[str]()
        while True:
            own = ([kind, name, why] for kind, table in tables.items() for name, why in table.items())
            untold = (json.dumps(each) for each in own if (each[0], each[1]) not in self._shared)
            if not (told := agree(next(untold, None))):
                return news
            kind, name, why = json.loads(told)
            self._shared.add((kind, name))
            if name not in tables[kind]:
                logger.warning("The %s %s is off, as it is on another rank: %s", kind, name, why[0])
                tables[kind][name] = Refusal(*why)
                news |= {name} if kind == "kernel" else set()


def differs(agree: Agree, value: object) -> bool:
    """Whether any two ranks have different values."""
    return bool(agree(None if agree(repr(value)) == repr(value) else "differs"))
