"""The checker's result, as JSON and as Markdown."""

import re
from collections.abc import Iterator
from typing import Any

FORMAT = 1
_HEADINGS = {"breaking": "Breaking", "review": "To review"}


def summarise(plugin: str, steps: list[dict[str, Any]]) -> dict[str, Any]:
    grades = {finding["grade"] for step in steps for finding in step["findings"]}
    failed = any(step["tests"] and step["tests"]["status"] != "passed" for step in steps)
    status = "breaking" if failed or "breaking" in grades else "review" if grades else "clean"
    span = {"from": steps[0]["from"], "to": steps[-1]["to"]}
    return {"format": FORMAT, "plugin": plugin, "status": status, **span, "steps": steps}


def as_markdown(summary: dict[str, Any]) -> str:
    return "\n".join(_lines(summary)) + "\n"


def _lines(summary: dict[str, Any]) -> Iterator[str]:
    yield f"# {_code(summary['plugin'])} from vLLM {_code(summary['from'])} to {_code(summary['to'])}\n"
    yield f"Status: **{summary['status']}**\n"
    columns = ["Step", *_HEADINGS.values(), *(["Tests"] if summary["steps"][0]["tests"] else [])]
    yield f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|"
    for step in summary["steps"]:
        cells = [_span(step), *(str(len(_graded(step, grade))) for grade in _HEADINGS)]
        cells += [f"{tests['status']}: {_code(tests['log'])}" for tests in [step["tests"]] if tests]
        yield "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"
    for grade, heading in _HEADINGS.items():
        for step in summary["steps"]:
            if findings := _graded(step, grade):
                yield f"\n## {heading}: {_span(step)}\n"
                yield from map(_item, findings)


def _item(finding: dict[str, Any]) -> str:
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


def _graded(step: dict[str, Any], grade: str) -> list[dict[str, Any]]:
    return [finding for finding in step["findings"] if finding["grade"] == grade]


def _span(step: dict[str, Any]) -> str:
    return f"{_code(step['from'])} to {_code(step['to'])}"


def _code(text: str) -> str:
    fence, pad = _fence(text, 1), " " * ("`" in text)
    return f"{fence}{pad}{' '.join(text.splitlines())}{pad}{fence}"


def _fence(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])
