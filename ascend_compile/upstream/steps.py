"""Goes through the releases, and finds the uses that each one makes worse."""

import difflib
from collections.abc import Iterator
from dataclasses import dataclass

from ascend_compile.upstream.analysis.modules import Modules
from ascend_compile.upstream.analysis.reach import reachable
from ascend_compile.upstream.analysis.replacements import without_base
from ascend_compile.upstream.analysis.use import NO_BASE, Grade, Place, Use
from ascend_compile.upstream.analysis.uses import find_uses
from ascend_compile.upstream.analysis.world import MISSING, World
from ascend_compile.upstream.files import Files
from ascend_compile.upstream.releases import Release


@dataclass(frozen=True)
class Finding:
    """One use of vLLM that an upgrade breaks, or that needs a review."""

    grade: Grade
    kind: str
    file: str
    line: int
    name: str
    problem: str
    old: str | None
    new: str | None
    release: str
    diff: str | None = None


class Reading:
    """The plugin, beside one release."""

    def __init__(self, plugin: Files, release: Release, earlier: "Reading | None" = None) -> None:
        self.label = release.label
        self.world: World = World(
            Modules(release.read()), Modules(plugin), earlier.world if earlier else None
        )
        self.world.plugin.trees = reachable(
            plugin, release.version, lambda path: self.world.resolve(path) is not MISSING
        )
        self.uses = find_uses(self.world)
        if earlier:
            earlier.world.forget_earlier()

    def findings_since(self, earlier: "Reading") -> list[Finding]:
        found = [
            each for place in sorted(self.uses) for each in self._compare(place, earlier.uses.get(place))
        ]
        return sorted(dict.fromkeys(found), key=lambda finding: finding.grade)

    def _compare(self, place: Place, old: Use | None) -> Iterator[Finding]:
        new = self.uses[place]
        if old is None and not new.stands_alone:
            return
        old = old or Use(place.name if place.kind == "import" else None)
        worse = {
            text: grade
            for text, grade in new.problems.items()
            if old.problems.get(text) not in (grade, "breaking")
        }
        if old.problems and place.kind in ("import", "string", "attribute", "abstract"):
            # It was broken or unused before. All that can be news is another move.
            worse = new.problems if place.kind != "abstract" and old.form and old.form != new.form else {}
        if NO_BASE in worse:
            worse[NO_BASE] = without_base(self.world, place.name)
        for was, now in zip(old.binding, new.binding, strict=False):
            if was != now and was in new.siblings:
                worse[f"the argument for `{was}` now goes to `{now}`"] = "breaking"
                break

        def finding(grade: Grade, problem: str, diff: str | None = None) -> Finding:
            return Finding(
                grade,
                place.kind,
                place.file,
                place.line,
                place.name,
                problem,
                old.form,
                new.form,
                self.label,
                diff,
            )

        if worse:
            name = place.name.rpartition(".")[2]
            renamed = (
                difflib.get_close_matches(name, sorted(new.siblings - old.siblings), 1)
                if not new.form
                else []
            )
            yield finding(min(worse.values()), "; ".join([*worse, *(f"`{each}` is new" for each in renamed)]))
        elif old.source and new.source and old.logic != new.logic:
            lines = difflib.unified_diff(
                old.source.splitlines(True), new.source.splitlines(True), "before", self.label
            )
            yield finding("review", "the function that it replaces has changed", "".join(lines))
