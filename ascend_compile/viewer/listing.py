"""A graph as Python, with each node's type and the model's own lines between."""

from ascend_compile.viewer.history import History, Line


def statement(line: Line) -> str:
    if line.op == "output":
        return f"return {line.arguments}"
    if line.op == "input":
        return f'{line.name}: "{line.type}"'
    return f'{line.name}: "{line.type}" = {line.op}({line.arguments})'


def as_python(history: History, stage: str) -> str:
    shot, source = history.at_end_of(stage), None
    text = [f"# Stage {stage}: {shot.launches} launches.", "", "def forward("]
    text += [f"    {statement(line)}," for line in shot.lines if line.op == "input"]
    text.append("):")
    for line in shot.lines:
        if line.op == "input":
            continue
        if line.source not in (None, source):
            source = str(line.source)
            words = f"{source}: {history.sources.get(source, [''])[-1]}".split()
            text += ["", f"    # {' '.join(words)}"]
        text.append(f"    {statement(line)}")
    return "\n".join(text) + "\n"
