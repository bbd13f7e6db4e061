from pathlib import Path

from click.testing import CliRunner

import fastphys as fp
from fastphys.cli import main


def test_demo_writes_a_snapshot_and_a_picture_and_overwrites_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("power.txt").write_text("0.001 100\n10 100\n")
    for extra, folder in ([], "fastphys-demo"), (["--power", "power.txt"], "fastphys-demo-2"):
        result = CliRunner().invoke(main, ["demo", "--n", "16", "--steps", "3", *extra])
        assert result.exit_code == 0, result.output
        assert fp.Simulation.load(Path(folder, "snapshot.hdf5")).time == 1
        assert Path(folder, "demo.png").read_bytes().startswith(b"\x89PNG")
    refused = CliRunner().invoke(main, ["demo", "--output", "fastphys-demo"])
    assert (refused.exit_code, "exists" in refused.output) == (1, True)


def test_demo_reports_a_bad_table_and_writes_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("power.txt").write_text("1 100\n2 100\n")
    result = CliRunner().invoke(main, ["demo", "--power", "power.txt"])
    assert (result.exit_code, "covers k = 1 to 2" in result.output) == (1, True)
    assert [file.name for file in tmp_path.iterdir()] == ["power.txt"]


def test_info():
    output = CliRunner().invoke(main, ["info"]).output
    assert all(fact in output for fact in (fp.__version__, "numba", "bits", "threads", "cache"))
