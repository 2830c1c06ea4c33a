"""When a registry is asked about a tag, and which image a create and a build then get."""

from platform import machine
from subprocess import run

import pytest
from e2b import SandboxException, Template
from harness.guest import output
from harness.images import Layout, entry, tar_of
from harness.server import AENV, clean_environment


@pytest.fixture
def push(registry, front, tmp_path):
    """Makes a tag of `python` stand for an image whose variable V is `version`."""

    def push(version, tag="3.12"):
        layout = Layout(tmp_path / f"image-{version}").add(tar_of(entry("v", version.encode())))
        registry.push(layout.configure(f"--config.env=V={version}"), f"python:{tag}")
        return f"{front.host}/python:{tag}"

    return push


def versions(server, name):
    """Return what a create and a build of this image get, once both have shown the same digest."""
    log = server.build(Template().from_image(name), "built")
    sandboxes = server.create(name), server.create("built")
    (image,) = {server.info(each)["image"] for each in sandboxes}
    assert (f"The image is {image}" in log, "@sha256:" in image) == (True, True)
    assert server.request("GET", "/templates/built").json()["image"] == image
    return [output(each, "echo $V") for each in sandboxes]


def test_a_tag_that_has_moved_is_followed_only_after_the_stated_time(own_fake, front, push):
    server = own_fake()
    name = push("old")
    assert versions(server, name) == ["old", "old"]
    asked = len(front.paths)
    push("new")
    assert (versions(server, name), len(front.paths)) == (["old", "old"], asked)

    server.variables["AENV_IMAGE_TAG_CHECK_SECS"] = 0
    server.restart()
    assert output(server.create(name), "echo $V") == "new"
    assert versions(server, name) == ["new", "new"]
    push("newest")
    assert versions(server, name) == ["newest", "newest"]
    # However often the tag was checked, each image has cost one pull.
    assert front.pulls == 3


def test_a_limit_on_pulls_or_an_outage_leaves_the_image_that_the_server_has(
    own_fake, front, push, monkeypatch
):
    monkeypatch.setattr("agentenv.templates.oci.distribution._FIRST_DELAY_SECONDS", 0)
    server = own_fake(AENV_IMAGE_TAG_CHECK_SECS=0)
    name = push("old")
    versions(server, name)
    push("new")
    front.pull_limit = front.pulls
    assert versions(server, name) == ["old", "old"]
    with pytest.raises(SandboxException, match=r"429.*a login may raise the limit"):
        server.create(push("other", "3.13"))
    front.is_down = True
    assert versions(server, name) == ["old", "old"]
    assert f"{name} stays" in server.log.read_text()


def test_pulling_one_tag_hides_no_other_and_pulling_again_follows_it(own_fake, front, push):
    server = own_fake(AENV_IMAGE_RESOLVER_SEARCH_REGISTRIES=front.host)
    push("twelve")
    push("thirteen", "3.13")
    server.client("pull", "python:3.12")
    for tag, version in (("3.12", "twelve"), ("3.13", "thirteen")):
        assert versions(server, f"python:{tag}") == [version, version]
    push("later")
    server.client("pull", "python:3.12")
    assert output(server.create("python"), "echo $V") == "later"
    with pytest.raises(SandboxException, match="does not exist"):
        server.create("built:3.13")


def test_a_dockerfile_for_another_platform_fails_and_says_so(own_fake, tmp_path):
    server = own_fake()
    for platform, status in (("$BUILDPLATFORM", 0), (f"linux/{machine()}", 0), ("linux/s390x", 1)):
        (tmp_path / "Dockerfile").write_text(f"FROM --platform={platform} base\n")
        command = [*AENV, "build", tmp_path, "--name", "built", "--wait"]
        done = run(command, env=clean_environment(**server.exports), capture_output=True, text=True)
        assert (done.returncode, "it needs linux/s390x" in done.stderr) == (status, bool(status))
