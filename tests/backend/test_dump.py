import torch

from tests.support.compiling import Block


def run(trial, **options):
    torch._dynamo.reset()
    with torch.no_grad():
        trial.compile(Block(), **options)(torch.randn(3, 64), torch.randn(3, 64))


def test_a_cached_compilation_is_dumped_whole(trial):
    run(trial, dump_dir=None)
    for _ in range(2):
        run(trial)
        assert trial.outcome.report["cache"]["status"] == "hit"
        assert trial.outcome.report["launches"] == {"before": 12, "after": 4}
        assert "ops.swiglu(" in (trial.dump / "piece_0_1_lifted.py").read_text()
    assert "tracing to ATen" not in trial.outcome.report["seconds"]


def test_a_new_dump_removes_the_last_ones_files_and_no_others(trial, tmp_path):
    run(trial)
    old = (trial.dump / "piece_0_0_aten.py").read_text()
    (folder := tmp_path / "again").mkdir()
    for name in "piece_7_0_aten.py", "piece_7_0_aten.kept.py":
        (folder / name).write_text(old)
    run(trial, dump_dir=folder)
    assert [path.name for path in folder.glob("piece_7*")] == ["piece_7_0_aten.kept.py"]
