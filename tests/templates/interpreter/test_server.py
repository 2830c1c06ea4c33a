"""E2B's code interpreter SDK, on a template whose packages come from a mock index."""

import base64
import shutil
import subprocess
import zipfile

import pytest
from e2b import SandboxException, TimeoutException
from e2b_code_interpreter import Sandbox
from harness.fetch import WHEELS
from harness.guest import fork
from harness.matrix import ALL_WHEELS
from harness.server import AENV, clean_environment


def build(server, world, wheels, *options):
    world.wheels = wheels
    command = [*AENV, "build-interpreter", "--index-url=https://good.test/simple", *options]
    subprocess.run(command, env=clean_environment(**server.exports), check=True)


@pytest.fixture
def trusting(own_server, world):
    return own_server(AENV_NETWORK_CA_CERTIFICATES_PATH=world.certificate)


@pytest.fixture
def lean_wheels(tmp_path):
    """The kernel does without its completer and its debugger, which are most of pip's work."""
    lean = shutil.copytree(WHEELS, tmp_path / "wheels")
    for wheel in (*WHEELS.glob("jedi-*"), *WHEELS.glob("debugpy-*")):
        with zipfile.ZipFile(wheel) as whole, zipfile.ZipFile(lean / wheel.name, "w") as empty:
            for name in whole.namelist():
                if name.endswith((".dist-info/METADATA", ".dist-info/WHEEL", ".dist-info/RECORD")):
                    empty.writestr(name, whole.read(name))
    return lean


@pytest.mark.timeout(1200)
def test_code_runs_with_contexts_errors_and_rich_results_and_forks_keep_variables(
    trusting, world, lean_wheels
):
    build(trusting, world, lean_wheels, "--package=ipykernel")
    sandbox = Sandbox.create(envs={"A": "create"}, timeout=900, **trusting.options)
    done = sandbox.run_code("import os, sys; x = 6; print('out'); print('err', file=sys.stderr); x")
    assert ("".join(done.logs.stdout), "".join(done.logs.stderr)) == ("out\n", "err\n")
    assert (done.text, done.execution_count, done.error) == ("6", 1, None)
    error = sandbox.run_code("1 / 0").error
    assert (error.name, "1 / 0" in error.traceback) == ("ZeroDivisionError", True)
    rich = sandbox.run_code("from IPython.display import *; display(HTML('<b>')); JSON({'a': 1})")
    assert (rich.results[0].html, rich.results[1].json) == ("<b>", {"a": 1})
    assert [each.is_main_result for each in rich.results] == [False, True]

    shown = "os.environ['A'], os.environ['E2B_SANDBOX_ID']"
    assert sandbox.run_code(shown, envs={"A": "own"}).text == repr(("own", sandbox.sandbox_id))
    for child in fork(sandbox, 2):
        expected = repr((7, "create", child.sandbox_id))
        assert child.run_code(f"x += 1; x, {shown}").text == expected
    with pytest.raises(TimeoutException):
        sandbox.run_code("while True: pass", timeout=2)
    assert sandbox.run_code("x").text == "6"
    assert "".join(sandbox.run_code("echo $A", language="bash").logs.stdout) == "create\n"
    with pytest.raises(SandboxException, match="no Jupyter kernel for 'r'"):
        sandbox.run_code("1", language="r")

    context = sandbox.create_code_context(cwd="/tmp")
    assert sandbox.run_code("x", context=context).error.name == "NameError"
    assert sandbox.run_code("y = 1; import os; os.getcwd()", context=context).text == "/tmp"
    sandbox.restart_code_context(context)
    assert sandbox.run_code("y", context=context).error.name == "NameError"
    assert sandbox.run_code("import os; os._exit(1)", context=context).error.name == "DeadKernel"
    sandbox.remove_code_context(context)
    assert [each.language for each in sandbox.list_code_contexts()] == ["python", "bash"]


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_the_default_packages_give_plots_and_tables(trusting, world):
    build(trusting, world, ALL_WHEELS)
    sandbox = Sandbox.create(timeout=900, **trusting.options)
    plot = sandbox.run_code("import matplotlib.pyplot as plt; plt.plot([1, 2]); plt.show()")
    assert base64.b64decode(plot.results[0].png).startswith(b"\x89PNG")
    (table,) = sandbox.run_code("import pandas; pandas.DataFrame({'a': [1, 2]})").results
    assert (table.data, "<table" in table.html) == ({"a": [1, 2]}, True)
