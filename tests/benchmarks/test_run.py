import json
import subprocess
from xml.etree import ElementTree

import pytest
from harness.fetch import DEPS
from harness.server import AENV, Server, clean_environment

pytestmark = pytest.mark.root


@pytest.mark.parametrize(
    ("parts", "targets"),
    [
        (["lifecycle", "rewind", "forks"], 17),
        pytest.param([], 47, marks=pytest.mark.slow),
    ],
)
def test_a_small_run_measures_every_side_and_leaves_nothing(tmp_path, parts, targets):
    plot = tmp_path / "plot.svg"
    printed = subprocess.check_output(
        [
            *AENV,
            "bench",
            "--json",
            "--rounds=1",
            "--heavy-rounds=1",
            "--scale=0.02",
            f"--plot={plot}",
            *(f"--only={part}" for part in parts),
        ],
        env=clean_environment(AENV_HOME_PATH=tmp_path, AENV_DEPS_PATH=DEPS),
    )
    results = json.loads(printed)
    measures = {each["name"]: each for each in results["measures"]}
    for name in (
        "create",
        "create and command",
        "warm command",
        "rewind and command",
        "pause",
        "resume",
        "snapshot",
        "fork and a command in each",
    ):
        for side in ("aenv", "stock"):
            assert 0 < measures[name][side]["p50"] <= measures[name][side]["p99"]
    assert measures["resume"]["floor"]["p50"] > 0
    assert len(results["targets"]) == targets
    assert "warm command" in [each.text for each in ElementTree.parse(plot).iter()]
    assert list(tmp_path.iterdir()) == [plot]
    assert not Server(tmp_path).helpers()
