"""Harnesses that speak Docker, unmodified, with a scripted model or a given solution."""

import json
import textwrap
import zipfile

import pytest
from harness.fetch import COMPOSE_2, DEBIAN_TAR, SWE_REX
from harness.images import Layout

# A repository with a bug, and a test that prints its result as pytest would.
TASK = """
    FROM base
    WORKDIR /testbed
    RUN echo 'def add(a, b): return a - b' >calc.py && git init -q && git add . \\
        && git -c user.name=a -c user.email=a@example.org commit -qm task
"""
CHECK = "python3 -B -c 'import calc; assert calc.add(2, 3) == 5'"
FIX = "sed -i s/-/+/ calc.py"


def write(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(textwrap.dedent(text).lstrip())


def python(engine, code):
    """Run a program with the harnesses' Python, and return the `result` that it has set."""
    saving = "import json, pathlib; pathlib.Path('result.json').write_text(json.dumps(result))"
    engine.run("python", "-c", f"{textwrap.dedent(code)}\n{saving}")
    return json.loads((engine.directory / "result.json").read_text())


@pytest.fixture
def task(real):
    real("build", "-t", "task", "-", input=textwrap.dedent(TASK))
    return "task"


@pytest.fixture(scope="module")
def debian(scratch, registry):
    return registry.push(Layout(scratch / "docker-debian").add(DEBIAN_TAR), "docker-debian:1")


def test_swe_bench_grades_a_right_and_a_wrong_patch(real, task, tmp_path):
    script = (
        "#!/bin/bash\nset -uxo pipefail\ncd /testbed\n: '>>>>> Start Test Output'\n"
        f"{CHECK} && echo PASSED test_add || echo FAILED test_add\n: '>>>>> End Test Output'\n"
    )
    instance = {"image": task, "repo": "a/calc", "version": "1", "eval_script": script}
    instance |= {"FAIL_TO_PASS": ["test_add"], "PASS_TO_PASS": [], "eval_type": "pass_and_fail"}
    instance |= {"log_parser": "parse_log_pytest"}
    patch = "--- a/calc.py\n+++ b/calc.py\n@@ -1 +1 @@\n-def add(a, b): return a - b\n+{}\n"
    signs = {"right": "+", "wrong": "*"}
    predictions = [
        {
            "instance_id": name,
            "model_name_or_path": "scripted",
            "model_patch": patch.format(f"def add(a, b): return a {sign} b"),
        }
        for name, sign in signs.items()
    ]
    (tmp_path / "instances.json").write_text(
        json.dumps([instance | {"instance_id": name} for name in signs])
    )
    (tmp_path / "predictions.json").write_text(json.dumps(predictions))
    flags = "--dataset_name instances.json --predictions_path predictions.json --run_id one"
    printed = real.run("python", "-m", "swebench.harness.run_evaluation", *flags.split())
    (report,) = (json.loads(path.read_text()) for path in tmp_path.glob("**/scripted.one.json"))
    assert (report["resolved_ids"], report["unresolved_ids"]) == (["right"], ["wrong"]), printed
    assert real.server.sandbox_ids() == []


def test_mini_swe_agent_solves_a_task(real, task):
    steps = [CHECK, FIX, f"{CHECK} && echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT && git diff"]
    result = python(
        real,
        f"""
        from minisweagent.agents.default import DefaultAgent
        from minisweagent.environments.docker import DockerEnvironment
        from minisweagent.models.test_models import DeterministicModel, make_output

        model = DeterministicModel(outputs=[make_output("", [{{"command": s}}]) for s in {steps!r}])
        environment = DockerEnvironment(image={task!r}, cwd="/testbed", timeout=300)
        prompts = dict(system_template="", instance_template="Mend add.")
        agent = DefaultAgent(model, environment, cost_limit=9, **prompts)
        result = agent.run() | dict(messages=str(agent.messages))
        """,
    )
    assert result["exit_status"] == "Submitted"
    assert "+def add(a, b): return a + b" in result["submission"]
    assert "AssertionError" in result["messages"]


def test_swe_rex_solves_a_task_through_a_published_port(real, task, tmp_path):
    for wheel in SWE_REX.iterdir():
        zipfile.ZipFile(wheel).extractall(tmp_path / "rex/site")
    launcher = '#!/bin/sh\nPYTHONPATH=/opt/site exec python3 -m swerex.server "$@"\n'
    dockerfile = (
        f"FROM {task}\nCOPY site /opt/site\nCOPY --chmod=755 swerex-remote /usr/local/bin/\n"
    )
    write(tmp_path / "rex", {"Dockerfile": dockerfile, "swerex-remote": launcher})
    real("build", "-t", "rex", tmp_path / "rex")
    codes = python(
        real,
        f"""
        import asyncio
        from swerex.deployment.docker import DockerDeployment
        from swerex.runtime.abstract import BashAction, CreateBashSessionRequest

        async def main():
            deployment = DockerDeployment(image="rex", startup_timeout=900)
            await deployment.start()
            await deployment.runtime.create_session(CreateBashSessionRequest(startup_timeout=300))
            actions = [BashAction(command=each, check="silent") for each in {[CHECK, FIX, CHECK]!r}]
            codes = [(await deployment.runtime.run_in_session(each)).exit_code for each in actions]
            await deployment.stop()
            return codes

        result = asyncio.run(main())
        """,
    )
    assert codes == [1, 0, 0]


@pytest.mark.parametrize(
    ("agent", "reward"), [("oracle", 1), pytest.param("nop", 0, marks=pytest.mark.slow)]
)
def test_harbor_runs_a_task_with_two_services(real, debian, busybox, tmp_path, agent, reward):
    compose = f"""
        services:
          main:
            depends_on: {{vault: {{condition: service_healthy}}}}
          vault:
            image: {busybox}
            command: nc -ll -p 7000 -e echo secret
            healthcheck: {{test: "nc vault 7000", interval: 0.5s, retries: 100}}
    """
    task = {
        "task.toml": "[environment]\nmemory_mb = 1024\ncpus = 2\n",
        "instruction.md": "Put the vault's secret in /app/answer.",
        "environment/Dockerfile": f"FROM {debian}\nWORKDIR /app\n",
        "environment/docker-compose.yaml": compose,
        "solution/solve.sh": "#!/bin/bash\ncat </dev/tcp/vault/7000 >/app/answer\n",
        "tests/test.sh": "#!/bin/bash\ncat answer | grep -c secret >/logs/verifier/reward.txt\n",
    }
    write(tmp_path / "task", task)
    printed = real.run(
        "harbor", "run", "--path", "task", "--agent", agent, "--env", "docker", "--jobs-dir", "jobs"
    )
    (result,) = (json.loads(path.read_text()) for path in tmp_path.glob("jobs/*/*/result.json"))
    assert result["exception_info"] is None, printed
    assert result["verifier_result"]["rewards"] == {"reward": reward}
    assert real.server.sandbox_ids() == []


SELF_CHECK = """
    import json, sys
    from inspect_ai import Task, eval
    from inspect_ai.dataset import Sample
    from inspect_ai.solver import solver
    from inspect_ai.util import sandbox
    from inspect_ai.util._sandbox import self_check

    outcomes = {}

    @solver
    def check():
        async def solve(state, generate):
            for name, function in vars(self_check).items():
                if name.startswith("test_") and sys.argv[1] in name:
                    try:
                        await function(sandbox())
                        outcomes[name] = None
                    except Exception as error:
                        outcomes[name] = repr(error)[:500]
            return state
        return solve

    task = Task([Sample("check")], solver=check(), sandbox=("docker", "compose.yaml"))
    (log,) = eval(task, model="mockllm/model", display="none")
    assert log.status == "success", log.error
    print(json.dumps(outcomes))
"""
# Root may read and write anything, so Inspect's own suite expects these to fail under Docker too.
NOT_FOR_ROOT = {
    "test_read_file_not_allowed",
    "test_write_text_file_without_permissions",
    "test_write_binary_file_without_permissions",
}


@pytest.mark.parametrize(
    "chosen", ["test_read_and_write_file_", pytest.param("", marks=pytest.mark.slow)]
)
def test_inspects_docker_sandbox_passes_its_own_self_check(real, tmp_path, chosen):
    dockerfile = "FROM base\nWORKDIR /work\n"
    service = "{build: ., command: tail -f /dev/null, init: true, network_mode: none}"
    files = {
        "Dockerfile": dockerfile,
        "compose.yaml": f"services:\n  default: {service}\n",
        "check.py": SELF_CHECK,
    }
    write(tmp_path / "eval", files)
    real.use_compose(COMPOSE_2)
    outcomes = json.loads(
        real.run("python", "check.py", chosen, cwd=tmp_path / "eval").splitlines()[-1]
    )
    print(len(outcomes), "checks")
    assert len(outcomes) >= 3
    assert {
        name: error for name, error in outcomes.items() if error and name not in NOT_FOR_ROOT
    } == {}
