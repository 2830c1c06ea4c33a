import json
import subprocess

import pytest
from harness.fetch import DEPS
from harness.server import AENV, clean_environment

pytestmark = pytest.mark.root


def soak(home, operations):
    done = subprocess.run(
        [*AENV, "bench", "soak", "--json", f"--operations={operations}"],
        env=clean_environment(AENV_HOME_PATH=home, AENV_DEPS_PATH=DEPS),
        stdout=subprocess.PIPE,
    )
    print(done.stdout.decode())
    results = json.loads(done.stdout)
    assert (sum(results["operations"].values()), results["failures"]) == (operations, [])
    assert done.returncode == bool(results["leaks"])
    assert not list(home.iterdir())
    return results


@pytest.mark.slow
def test_a_short_soak_has_no_failure_and_leaves_no_process_or_file(tmp_path):
    results = soak(tmp_path, 60)
    # So short a warm-up does not bring memory to its working size.
    assert set(results["leaks"]) <= {"memory_mib"}


@pytest.mark.slow
@pytest.mark.timeout(4 * 3600)
def test_after_ten_thousand_operations_all_is_back_where_it_began(tmp_path):
    results = soak(tmp_path, 10_000)
    assert (len(results["operations"]), results["leaks"]) == (13, [])
