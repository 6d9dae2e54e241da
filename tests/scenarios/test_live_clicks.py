import runpy
from pathlib import Path
from xml.etree import ElementTree

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "live_clicks.py"


@pytest.mark.big
def test_the_live_model_follows_the_drift(tmp_path):
    example = runpy.run_path(str(EXAMPLE))
    losses = example["run"](10, 5000)
    assert losses[0, 0] == pytest.approx(losses[0, 1], abs=1e-5)
    assert losses[-1, 0] < 0.95 * losses[-1, 1]
    example["plot"](losses, tmp_path / "plot.svg")
    assert len(ElementTree.parse(tmp_path / "plot.svg").findall("{*}polyline")) == 2
