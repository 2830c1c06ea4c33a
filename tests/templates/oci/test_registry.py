"""The client of registries, against a real one. No VM takes part."""

import base64
import contextlib
import json
import os

import pytest
from harness.images import Layout, entry, run, tar_of
from harness.registries import Registry, free_port

from agentenv.config import ImageSettings
from agentenv.errors import AenvError, ImageError, ImageNotFound, RegistryUnreachable
from agentenv.storage.catalog import owners
from agentenv.templates.oci import references, spec
from agentenv.templates.oci.logins import Login
from agentenv.templates.oci.registry import Registries

LOGIN = "trainer", "se:cret"


@pytest.fixture
def pull(tmp_path):
    async def pull(name, login=None, architecture="amd64", **resolver):
        (config := tmp_path / "config.json").exists() or config.write_text("{}")
        settings = ImageSettings(resolver=resolver, docker_config_path=config)
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback((registries := Registries(settings)).close)
            source = registries.open(registries.candidates(name)[0], login)
            image = await source.image(architecture)
            await source.download(image.layers[0], tmp_path / "layer")
        assert spec.digest_of((tmp_path / "layer").read_bytes()) == image.layers[0].digest
        return image

    return pull


@pytest.fixture
def small(tmp_path):
    return Layout(tmp_path / "small").add(tar_of(entry("f", os.urandom(5000))))


@pytest.mark.parametrize(
    ("text", "full"),
    [
        ("python:3.12", "docker.io/library/python:3.12"),
        ("index.docker.io/team/task", "docker.io/team/task:latest"),
        ("localhost/a", "localhost/a:latest"),
        (f"Host:5000/a/b__c:v@sha256:{'0' * 64}", f"host:5000/a/b__c@sha256:{'0' * 64}"),
    ],
)
def test_names_are_read_as_docker_reads_them(text, full):
    assert str(references.parse(text)) == full


@pytest.mark.parametrize("text", ["/etc/passwd", "../x", "oci:/srv/image", "A:b", "a@b", "a/b?c"])
def test_a_path_is_no_images_name(text):
    with pytest.raises(ImageError, match="is not an image's name"):
        references.parse(text)


async def test_an_index_gives_this_platform_by_tag_and_by_digest(registry, small, pull):
    listed = []
    for architecture in ("arm64", "amd64"):
        name = registry.push(small.configure("--architecture", architecture), "multi:one", "-fv2s2")
        raw = run("skopeo", "inspect", "--tls-verify=0", "--raw", f"docker://{name}")
        platform = {"os": "linux", "architecture": architecture}
        listed.append({"digest": spec.digest_of(raw), "size": len(raw), "platform": platform})
    digest = registry.put_manifest("multi:all", spec.INDEX, manifests=listed)["digest"]
    for version in (":all", f"@{digest}"):
        assert (await pull(f"{registry.host}/multi{version}")).config.architecture == "amd64"
    with pytest.raises(
        ImageError, match="lacks the platform 'linux/riscv64'; it has 'linux/arm64'"
    ):
        await pull(f"{registry.host}/multi:all", architecture="riscv64")
    with pytest.raises(ImageError, match="its platform is 'linux/arm64'"):
        await pull(f"{registry.host}/multi@{listed[0]['digest']}")


@pytest.mark.root
async def test_basic_credentials_come_from_the_request_the_config_or_a_helper(
    tmp_path, small, pull, monkeypatch
):
    helper = tmp_path / "docker-credential-test"
    answer = json.dumps({"Username": LOGIN[0], "Secret": LOGIN[1]})
    helper.write_text(f"#!/bin/sh\necho '{answer}'")
    helper.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    with Registry.running(tmp_path / "private", LOGIN) as private:
        name = private.push(small, "a:b")
        with pytest.raises(ImageNotFound, match="needs credentials"):
            await pull(name)
        with pytest.raises(ImageError, match="refused the credentials of 'trainer'"):
            await pull(name, Login("trainer", "wrong"))
        await pull(name, Login(*LOGIN))
        auth = base64.b64encode(":".join(LOGIN).encode()).decode()
        for config in (
            {"auths": {f"https://{private.host}/v1/": {"auth": auth}}},
            {"credHelpers": {private.host: "test"}, "credsStore": "other"},
            {"credsStore": "test"},
        ):
            (tmp_path / "config.json").write_text(json.dumps(config), encoding="utf-8-sig")
            await pull(name)
        for text, cause in (
            ('{"credsStore": "none"}', "docker-credential-none"),
            ("[", "malformed"),
        ):
            (tmp_path / "config.json").write_text(text)
            with pytest.raises(AenvError, match=cause):
                await pull(name)


async def test_tokens_are_fetched_and_never_follow_a_redirect(front, busybox, pull, tmp_path):
    name, front.login = f"{front.host}/busybox:1", ()
    await pull(name)
    front.login = LOGIN
    await pull(name, Login(*LOGIN))
    with pytest.raises(ImageError, match="refused the credentials"):
        await pull(name, Login("trainer", "wrong"))
    config = {"auths": {front.host: {"identitytoken": Login(*LOGIN).header}}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    await pull(name)


async def test_a_busy_registry_is_tried_again_but_not_for_ever(front, busybox, pull):
    front.faults = [429, None, 503, None, "cut", 502]
    await pull(f"{front.host}/busybox:1")
    assert not front.faults
    front.is_down = True
    with pytest.raises(RegistryUnreachable, match="503"):
        await pull(f"{front.host}/busybox:1")


async def test_mirrors_come_first_and_the_allow_list_before_all(front, registry, busybox, pull):
    await pull("nowhere.test/busybox:1", mirrors=[f"nowhere.test=http://{front.host}"])
    front.faults = [404]
    await pull(busybox, mirrors=[f"{registry.host}=http://{front.host}"])
    await pull("busybox:1", search_registries=[registry.host], allowed_registries=[registry.host])
    with pytest.raises(ImageError, match=r"not in image\.resolver\.allowed_registries"):
        await pull(f"127.0.0.1:{free_port()}/busybox:1", allowed_registries=[registry.host])


@pytest.mark.parametrize(
    ("part", "damage", "cause"),
    [
        ("layer", lambda data: data[:-100], "is cut short"),
        ("layer", lambda data: data[:-1] + b"!", "is damaged"),
        ("layer", lambda data: data + b"!", "is longer"),
        ("config", lambda data: data.replace(b"linux", b"LINUX"), "is damaged"),
    ],
)
async def test_every_blob_is_checked(registry, small, pull, part, damage, cause):
    name = registry.push(small, "damaged:1")
    blob = small.manifest["config"] if part == "config" else small.manifest["layers"][0]
    stored = registry.file_of(blob["digest"])
    stored.write_bytes(damage(stored.read_bytes()))
    with pytest.raises(ImageError, match=f"blob {blob['digest']} {cause}"):
        await pull(name)


async def test_a_mirror_or_a_search_registry_can_be_a_project(
    front, registry, busybox, pull, caplog
):
    front.project = "hub"
    for path in ("hub", "v2/hub/"):
        await pull("nowhere.test/busybox:1", mirrors=[f"nowhere.test=http://{front.host}/{path}"])
    await pull("busybox:1", search_registries=[f"{front.host}/hub"])
    # Without its project it answers with a page, and the registry itself is asked.
    await pull(busybox, mirrors=[f"{registry.host}=http://{front.host}"])
    assert f"the mirror {front.host} does not serve" in caplog.text


async def test_a_download_goes_on_from_where_it_was_cut(
    front, registry, pull, tmp_path, monkeypatch
):
    monkeypatch.setattr("agentenv.templates.oci.distribution._FIRST_DELAY_SECONDS", 0)
    layout = Layout(tmp_path / "long").add(tar_of(entry("f", os.urandom(32 << 20))))
    registry.push(layout, "long:1")
    front.cut_after = 5 << 20
    await pull(f"{front.host}/long:1")
    assert len(front.paths) > 8


@pytest.fixture
def helpers(tmp_path, monkeypatch):
    """Installs a credential helper that runs a script."""
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")

    def install(name, script):
        (path := tmp_path / f"docker-credential-{name}").write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)

    return install


async def test_aws_keys_give_a_new_password_when_one_has_expired(front, busybox, helpers):
    front.login = LOGIN
    helpers("ecr-login", """echo '{"Username": "trainer", "Secret": "'$AWS_SECRET_ACCESS_KEY'"}'""")
    registries = Registries(ImageSettings())
    name = registries.candidates(f"{front.host}/busybox:1")[0]
    source = registries.open(name, Login.for_aws("id", LOGIN[1], "eu-west-1"))
    digest = await source.digest()
    front.token, front.expired_token = "newer", front.token
    assert await source.digest() == digest
    await registries.close()


async def test_a_login_that_fails_is_never_replaced_by_the_servers(
    front, busybox, pull, helpers, tmp_path
):
    front.login = LOGIN
    config = {"auths": {front.host: {"username": LOGIN[0], "password": LOGIN[1]}}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    helpers("ecr-login", "echo credentials not found in native keychain; exit 1")
    for login in (Login.for_aws("id", "wrong", ""), Login.for_aws("", "", "")):
        with pytest.raises(ImageError, match="the AWS keys give no login"):
            await pull(f"{front.host}/busybox:1", login)


async def test_a_public_image_needs_no_helper_that_works(front, busybox, pull, tmp_path):
    front.login = ()
    (tmp_path / "config.json").write_text('{"credsStore": "desktop"}')
    assert (await pull(f"{front.host}/busybox:1")).name.startswith(f"{front.host}/busybox@sha256:")


async def test_another_key_gets_no_private_address_and_no_login_unless_they_are_shared(
    front, busybox, pull, tmp_path, monkeypatch
):
    name, front.login = f"{front.host}/busybox:1", LOGIN
    config = {"auths": {front.host: {"username": LOGIN[0], "password": LOGIN[1]}}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    owners.current.set("ann")
    for spelling in ("127.0.0.1", "localhost", "[::ffff:7f00:1]"):
        with pytest.raises(ImageError, match=r"private address.*shared_registries"):
            await pull(name.replace("127.0.0.1", spelling), Login(*LOGIN))
    assert not front.paths
    await pull(name, shared_registries=[front.host])

    # From here on the registry counts as public, but not the store that it redirects to.
    distribution = "agentenv.templates.oci.distribution"
    monkeypatch.setattr(f"{distribution}._is_public", lambda _: not front.paths[3:])
    with pytest.raises(ImageNotFound, match="not shared with this key"):
        await pull(name)
    with pytest.raises(ImageError, match="localhost has a private address"):
        await pull(name, Login(*LOGIN))
