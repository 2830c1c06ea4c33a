"""Harbor, unmodified, runs tasks of our own with its E2B environment and its oracle agent."""

import json
import os
import subprocess

import pytest
from harness.fetch import DEBIAN_TAR
from harness.images import Layout
from harness.matrix import HARBOR
from harness.server import clean_environment

SORTED = '[ "$(cat /app/sorted.txt)" = "$(printf "2\\n9\\n10")" ]'


def write_task(directory, *, solution, check, settings="", environment=()):
    files = {
        "instruction.md": "Do what the solution does.",
        "task.toml": f"[environment]\ncpus = 1\nmemory_mb = 512\n{settings}",
        "solution/solve.sh": f"#!/bin/bash\n{solution}",
        "tests/test.sh": f"#!/bin/bash\n{check}\necho $((! $?)) >/logs/verifier/reward.txt",
        **{f"environment/{name}": text for name, text in dict(environment).items()},
    }
    for name in ("environment", "solution", "tests"):
        (directory / name).mkdir(parents=True)
    for name, text in files.items():
        (directory / name).write_text(f"{text}\n")


@pytest.mark.slow
@pytest.mark.skipif(not HARBOR.exists(), reason="Harbor needs micromamba, for its Python")
@pytest.mark.timeout(1800)
def test_each_task_gets_the_reward_that_its_solution_earns(server, registry, tmp_path):
    image = registry.push(Layout(tmp_path / "debian").add(DEBIAN_TAR), "harbor:1")
    tasks = tmp_path / "tasks"
    for name, sort in (("right", "sort -n"), ("wrong", "sort")):
        solution = f"mkdir /app; printf '10\\n2\\n9\\n' | {sort} | tee /app/sorted.txt"
        settings = f'docker_image = "{image}"'
        write_task(tasks / name, solution=solution, check=SORTED, settings=settings)
    dockerfile = f"FROM {image}\nWORKDIR /app\nENV ORDER=-n\nCOPY numbers.txt .\nRUN mv n* input"
    write_task(
        tasks / "built",
        solution='sort "$ORDER" input | tee sorted.txt',
        check=SORTED,
        environment={"Dockerfile": dockerfile, "numbers.txt": "10\n2\n9"},
    )

    options = "--env=e2b", "--agent=oracle", f"--path={tasks}", f"--jobs-dir={tmp_path / 'jobs'}"
    variables = {"HOME": tmp_path, "HARBOR_TELEMETRY": 0, "LITELLM_LOCAL_MODEL_COST_MAP": True}
    environment = clean_environment(**server.exports, **variables)
    subprocess.run([HARBOR, "run", *options], env=environment, cwd=tmp_path, check=True)

    outcomes = {}
    for path in tmp_path.glob("jobs/*/*/result.json"):
        trial = json.loads(path.read_text())
        assert not trial["exception_info"], trial["exception_info"]["exception_traceback"]
        printed = (path.parent / "agent" / "oracle.txt").read_text().split()
        reward = trial["verifier_result"]["rewards"]["reward"]
        outcomes[os.path.basename(trial["task_name"])] = reward, printed
    assert outcomes == {
        "right": (1, ["2", "9", "10"]),
        "wrong": (0, ["10", "2", "9"]),
        "built": (1, ["2", "9", "10"]),
    }
    assert server.sandbox_ids() == []
