import json
import subprocess

import pytest
from harness.fetch import DEPS
from harness.server import AENV, clean_environment

pytestmark = pytest.mark.root


def soak(home, operations, rollouts):
    done = subprocess.run(
        [*AENV, "bench", "soak", "--json", f"--operations={operations}", f"--rollouts={rollouts}"],
        env=clean_environment(AENV_HOME_PATH=home, AENV_DEPS_PATH=DEPS),
        stdout=subprocess.PIPE,
    )
    print(done.stdout.decode())
    results = json.loads(done.stdout)
    assert (sum(results["operations"].values()), results["failures"]) == (operations, [])
    assert sum(results["rollouts"]["attempts"].values()) == rollouts
    assert done.returncode == bool(results["leaks"])
    assert not list(home.iterdir())
    return results


@pytest.mark.slow
def test_a_short_soak_has_no_failure_and_leaves_no_process_or_file(tmp_path):
    results = soak(tmp_path, 60, 30)
    # So short a warm-up does not bring memory to its working size.
    assert set(results["leaks"]) <= {"memory_mib"}


@pytest.mark.slow
@pytest.mark.timeout(4 * 3600)
def test_after_a_long_soak_no_reward_was_wrong_and_all_is_back_where_it_began(tmp_path):
    results = soak(tmp_path, 10_000, 2100)
    assert results["rollouts"]["oversubscription"] > 2
    assert (len(results["operations"]), results["leaks"]) == (13, [])
