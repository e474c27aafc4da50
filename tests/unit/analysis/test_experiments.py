import json
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]


@pytest.mark.parametrize("name", sorted({path.stem for path in ROOT.glob("experiments/*.py")} - {"common"}))
def test_experiments_write_a_figure_and_numbers(name, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "experiments")
    monkeypatch.setattr("sys.argv", [name, str(tmp_path), "--quick"])
    runpy.run_path(str(ROOT / "experiments" / f"{name}.py"))
    assert (tmp_path / f"{name}.png").read_bytes().startswith(b"\x89PNG")
    assert all(json.loads((tmp_path / f"{name}.json").read_text(), parse_constant=pytest.fail).values())
