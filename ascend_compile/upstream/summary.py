"""The checker's result, as JSON and as Markdown."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from ascend_compile.files import Json

FORMAT = 1
_HEADINGS = {"breaking": "Breaking", "review": "To review"}
_MOST_ROWS = 10


def summarise(plugin: str, steps: list[Json]) -> Json:
    grades = {finding["grade"] for step in steps for finding in step["findings"]}
    failed = any(step["tests"] and step["tests"]["status"] != "passed" for step in steps)
    status = "breaking" if failed or "breaking" in grades else "review" if grades else "clean"
    span = {"from": steps[0]["from"], "to": steps[-1]["to"]}
    return {"format": FORMAT, "plugin": plugin, "status": status, **span, "steps": steps}


def as_markdown(summary: Json, short: bool = False) -> str:
    """An overview that fits a screen or two, and then, unless `short`, every finding."""
    return "\n".join([*_overview(summary), *(() if short else _details(summary))]) + "\n"


def _overview(summary: Json) -> Iterator[str]:
    steps = summary["steps"]
    breaking, review = ([each for step in steps for each in _graded(step, grade)] for grade in _HEADINGS)
    broken_files = Counter(finding["file"] for finding in breaking)
    yield f"# {_code(summary['plugin'])} from vLLM {_code(summary['from'])} to {_code(summary['to'])}\n"
    yield (
        f"Status: **{summary['status']}**. Uses of vLLM that break: {len(breaking)}, in {len(broken_files)} "
        f"file{'s' * (len(broken_files) != 1)}. To review: {len(review)}.\n"
    )
    rows = [
        [_span(step), *(len(_graded(step, grade)) for grade in _HEADINGS)]
        + [f"{tests['status']}: {_code(tests['log'])}" for tests in [step["tests"]] if tests]
        for step in steps
    ]
    yield from _table(["Step", *_HEADINGS.values(), *(["Tests"] if steps[0]["tests"] else [])], rows)
    if breaking:
        rows = []
        for file, count in broken_files.most_common(_MOST_ROWS):
            names = Counter(finding["name"] for finding in breaking if finding["file"] == file)
            rows.append([_code(file), count, _code(names.most_common(1)[0][0])])
        yield ""
        yield from _table(["File to change", "Breaking", "Most often"], rows)
    if len(broken_files) > _MOST_ROWS:
        yield f"\nAnd {len(broken_files) - _MOST_ROWS} more."


def _details(summary: Json) -> Iterator[str]:
    for grade, heading in _HEADINGS.items():
        for step in summary["steps"]:
            if findings := _graded(step, grade):
                yield f"\n## {heading}: {_span(step)}\n"
                yield from map(_item, findings)


def _table(columns: Sequence[str], rows: Sequence[Sequence[object]]) -> Iterator[str]:
    yield f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|"
    for row in rows:
        yield "| " + " | ".join(str(cell).replace("|", r"\|") for cell in row) + " |"


def _item(finding: Json) -> str:
    place = f"{finding['file']}:{finding['line']}"
    lines = [f"- {_code(place)}: {finding['kind']} {_code(finding['name'])}: {finding['problem']}"]
    if finding["old"] != finding["new"]:
        lines += [
            f"  - {side}: {_code(finding[side])}"
            for side in ("old", "new")
            if finding[side] not in (None, finding["name"])
        ]
    if diff := finding["diff"]:
        fence = _fence(diff, 3)
        lines += ["", f"  {fence}diff", *(f"  {line}" for line in diff.splitlines()), f"  {fence}"]
    return "\n".join(lines)


def _graded(step: Json, grade: str) -> list[Json]:
    return [finding for finding in step["findings"] if finding["grade"] == grade]


def _span(step: Json) -> str:
    return f"{_code(step['from'])} to {_code(step['to'])}"


def _code(text: str) -> str:
    fence, pad = _fence(text, 1), " " * ("`" in text)
    return f"{fence}{pad}{' '.join(text.splitlines())}{pad}{fence}"


def _fence(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])
