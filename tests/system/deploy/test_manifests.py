"""The Compose file, the Kubernetes manifests and the workflow, each before its own program."""

import base64
import contextlib
import json
import re
import secrets
import shutil
import subprocess

import pytest
from harness.deploying import TOOLS
from harness.fetch import ROOT
from harness.images import run
from harness.registries import free_port
from harness.waiting import eventually

from agentenv.config import setting_names
from agentenv.config.loading import load_settings, variable_for

pytestmark = pytest.mark.slow


def tool(name, *arguments, **options):
    command, variables = [TOOLS / name, *arguments], {"PATH": f"{TOOLS}:/usr/bin", "HOME": "/none"}
    return subprocess.run(command, env=variables, capture_output=True, text=True, **options)


def said(done):
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def follow_the_manual(file, directory):
    """Runs the lines of docs/install.md that make this file of secrets."""
    manual = (ROOT / "docs/install.md").read_text()
    (lines,) = re.findall(rf"^cat >{re.escape(file)} <<EOF\n.*?^EOF$", manual, re.M | re.S)
    given = "DATABASE_URL=postgresql://aenv@db/aenv S3_KEY_ID=id S3_SECRET=word"
    subprocess.run(["sh", "-ec", f"{given}\n{lines}"], cwd=directory, check=True)


def settings_from(variables):
    assert variables.keys() <= set(map(variable_for, setting_names()))
    return load_settings(environ=variables)


def test_the_workflow_and_the_scripts_pass_their_linters():
    assert said(tool("actionlint", *ROOT.glob(".github/workflows/*"))) == ""
    assert said(tool("shellcheck", *ROOT.glob("deploy/*.sh"))) == ""


def test_compose_needs_its_secrets_and_gives_each_server_settings_that_it_knows(tmp_path):
    shutil.copy(ROOT / "deploy/compose/compose.yaml", tmp_path)
    config = "docker-compose", "config", "--format=json"
    refused = tool(*config, cwd=tmp_path)
    assert (refused.returncode != 0, "put it in .env" in refused.stderr) == (True, True)
    follow_the_manual(".env", tmp_path)
    services = json.loads(said(tool(*config, cwd=tmp_path)))["services"]
    assert services.keys() == {"gateway", "node-a", "node-b", "postgres", "s3"}
    assert [name for name, each in services.items() if "ports" in each] == ["gateway"]
    for name in ("gateway", "node-a", "node-b"):
        variables = services[name]["environment"]
        secret = settings_from(variables).backend.oss.access_key_secret
        assert secret == services["s3"]["environment"]["MINIO_ROOT_PASSWORD"]
        password = services["postgres"]["environment"]["POSTGRES_PASSWORD"]
        assert f":{password}@postgres/" in variables["AENV_DATABASE_URL"]
        assert services[name].get("privileged", False) == (name != "gateway")


@pytest.fixture
def kubectl(tmp_path):
    store, peer, port = f"http://127.0.0.1:{free_port()}", free_port(), free_port()
    token, key = secrets.token_hex(), tmp_path / "key.pem"
    (tmp_path / "tokens").write_text(f"{token},admin,admin,system:masters\n")
    run("openssl", "genrsa", "-out", key)
    etcd = f"""etcd --data-dir=etcd --listen-client-urls={store} --advertise-client-urls={store}
        --listen-peer-urls=http://127.0.0.1:{peer} --unsafe-no-fsync"""
    server = f"""kube-apiserver --etcd-servers={store} --cert-dir=. --token-auth-file=tokens
        --bind-address=127.0.0.1 --secure-port={port} --advertise-address=192.0.2.1
        --service-account-key-file={key} --service-account-signing-key-file={key}
        --service-account-issuer=https://test --service-cluster-ip-range=10.96.0.0/24
        --allow-privileged --authorization-mode=RBAC"""
    login = (
        f"--server=https://127.0.0.1:{port}",
        f"--token={token}",
        f"--cache-dir={tmp_path}/cache",
    )

    def kubectl(*arguments, **options):
        trust = f"--certificate-authority={tmp_path}/apiserver.crt"
        return tool("kubectl", *login, trust, "--namespace=agentenv-system", *arguments, **options)

    with contextlib.ExitStack() as stack:
        for name, *arguments in (etcd.split(), server.split()):
            process = subprocess.Popen([TOOLS / name, *arguments], cwd=tmp_path)
            stack.callback(stack.enter_context(process).kill)
        eventually(lambda: kubectl("get", "--raw=/readyz").stdout == "ok", 300)
        yield kubectl


def test_kubernetes_takes_the_manifests_and_would_admit_their_pods(kubectl, tmp_path):
    directory = shutil.copytree(ROOT / "deploy/kubernetes", tmp_path / "kubernetes")
    (directory / "secrets.env").unlink(missing_ok=True)
    apply = "apply", "--validate=strict", "--warnings-as-errors", "--kustomize", directory
    assert "secrets.env" in kubectl(*apply).stderr
    follow_the_manual("secrets.env", directory)
    assert len(said(kubectl(*apply)).splitlines()) == 8
    assert said(kubectl("diff", "--kustomize", directory)) == ""

    def get(*what):
        return json.loads(said(kubectl("get", *what, "--output=json")))

    # The controller that would make it is not running.
    said(kubectl("create", "serviceaccount", "default"))
    for workload in ("daemonset/agentenv-node", "deployment/agentenv-gateway"):
        template = get(workload)["spec"]["template"]
        template["metadata"]["name"] = workload.partition("/")[2]
        pod = json.dumps({"apiVersion": "v1", "kind": "Pod", **template})
        said(kubectl("create", "--filename=-", input=pod))
        (container,) = template["spec"]["containers"]
        plain, secret = container["envFrom"]
        variables = get("configmap", plain["configMapRef"]["name"])["data"]
        for name, value in get("secret", secret["secretRef"]["name"])["data"].items():
            variables[name] = base64.b64decode(value).decode()
        assert settings_from(variables).api_key.startswith("e2b_")
    assert get("pod/agentenv-node")["spec"]["priority"] >= 2_000_000_000
    selector = get("service/agentenv-gateway")["spec"]["selector"]
    chosen = get("pods", "--selector", ",".join(map("=".join, selector.items())))["items"]
    assert [each["metadata"]["name"] for each in chosen] == ["agentenv-gateway"]
