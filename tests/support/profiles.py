"""Rows of `kernel_details.csv`, as torch_npu's profiler writes them at level 1."""

COLUMNS = [
    *(
        "Device_id",
        "Model ID",
        "Stream ID",
        "Name",
        "Type",
        "Start Time(us)",
        "Duration(us)",
        "Wait Time(us)",
    ),
    *("Input Shapes", "Input Data Types", "Output Shapes", "aicore_time(us)"),
]


def row(name, start, us, wait, stream, is_replayed, inputs=None, outputs=None):
    """Triton's kernels name no graph, even inside one."""
    kind = name.rpartition("_")[2] if name.startswith("aclnn") else name
    graph = 47 if is_replayed and not name.islower() else 4294967295
    shapes = [f'"{each}"' if each else "N/A" for each in (inputs, outputs)]
    dtypes = ";".join(["DT_BF16"] * (inputs.count(";") + 1)) if inputs else "N/A"
    cells = 7, graph, stream, name, kind, f"{start:.3f}\t", us, wait, shapes[0], dtypes, shapes[1], 0.0
    return dict(zip(COLUMNS, cells, strict=True))
