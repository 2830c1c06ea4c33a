import json
import subprocess
from xml.etree import ElementTree

from harness.fetch import DEPS
from harness.server import AENV, Server, clean_environment


def test_a_small_run_measures_both_sides_and_leaves_nothing(tmp_path):
    plot = tmp_path / "plot.svg"
    printed = subprocess.check_output(
        [
            *AENV,
            "bench",
            "--json",
            "--rounds=2",
            "--heavy-rounds=1",
            "--scale=0.02",
            f"--plot={plot}",
        ],
        env=clean_environment(AENV_HOME_PATH=tmp_path, AENV_DEPS_PATH=DEPS),
    )
    results = json.loads(printed)
    measures = {each["name"]: each for each in results["measures"]}
    for name in (
        "create",
        "first command",
        "later command",
        "pause",
        "resume",
        "snapshot",
        "fork 2",
    ):
        for side in ("aenv", "stock"):
            assert 0 < measures[name][side]["p50"] <= measures[name][side]["p99"]
    assert measures["resume"]["floor"]["p50"] > 0
    assert len(results["targets"]) == 32
    assert "resume" in [each.text for each in ElementTree.parse(plot).iter()]
    assert list(tmp_path.iterdir()) == [plot]
    assert not Server(tmp_path).helpers()
