"""Each view of the console, in Chromium, on a server with fake VMs."""

import contextlib
import re

import pytest
from e2b import CommandExitException, Template
from harness.fake_cluster import FakeCluster
from harness.waiting import eventually
from playwright.sync_api import expect

from agentenv import sdk

MARKUP = '<img src=x onerror="window.pwned=1"><b id="injected">&amp;\u202e'
# The mark of direction is spelled out.
SHOWN = MARKUP.replace("\u202e", "\\u{202e}")


def state_of(server, sandbox):
    return server.info(sandbox).get("state")


def test_signing_in_takes_a_key_as_it_is_pasted_and_keeps_the_address(fake, console_of):
    console = console_of(fake, "/sandboxes?state=paused")
    console.photograph("sign-in")
    for wrong in ("e2b_0000", "clé"):
        console.sign_in(wrong).shows("does not know this key")
    console.sign_in(f" export E2B_API_KEY='{fake.key}' ").shows("There are no paused sandboxes")
    console.page.reload()
    console.shows("aenv start base")
    assert console.context.cookies() == []
    assert fake.key not in console.page.evaluate("JSON.stringify(localStorage)")
    console.press("Sign out")
    console.page.reload()
    console.page.get_by_label("Stay signed in").check()
    console.sign_in().shows("There are no paused sandboxes")
    other = console.context.new_page()
    other.goto(console.page.url)
    other.get_by_role("button", name="Sign out").click()
    console.shows("Sign in with")
    assert fake.key not in fake.log.read_text()


def test_the_overview_leads_to_the_sandbox_that_was_lost(own_fake, console_of):
    server = own_fake()
    console = console_of(server).sign_in()
    console.shows("Nothing has run in this time")
    lost, killed, paused, _ = (server.create() for _ in range(4))
    paused.pause()
    killed.kill()
    console.shows("No start failed in this time")
    server.vm_of(lost).crash()
    ending = eventually(lambda: sdk.ending(lost))
    figures = console.page.locator(".figures dd")
    expect(figures).to_have_text(["1", "0", "1", "4", re.compile(r"\d m?s"), "2"])
    expect(console.page.locator(".plot canvas")).to_have_count(3)
    console.shows("Pools")
    console.photograph("overview")
    console.follow("1 sandbox ended through the platform's fault.")
    console.has_rows(1)
    console.follow(lost.sandbox_id)
    console.shows(f"It ended because {ending.message}")
    console.follow("Files")
    console.shows("This sandbox has ended")


def test_the_list_follows_sandboxes_and_its_address_has_its_filter(fake, console_of):
    odd = "a b&c=d%41+é"
    console = console_of(fake, "/sandboxes").sign_in()
    wanted = fake.create(metadata={"run": odd, "step": "1"})
    other = fake.create(metadata={"run": "other"})
    console.has_rows(2)
    console.filter_by(f" run = {odd} ")
    console.has_rows(1)
    console.page.reload()
    console.shows(wanted.sandbox_id)
    console.has_rows(1)
    wanted.kill()
    console.shows("No sandbox matches")
    console.follow("the ended ones")
    console.shows("it was killed")
    console.page.get_by_label("Filter by fault").select_option("platform")
    console.shows("No sandbox matches")
    console.open("/sandboxes?state=ended").filter_by(wanted.sandbox_id[:8])
    console.has_rows(1)
    console.open("/sandboxes").filter_by(other.sandbox_id[:6])
    console.shows(other.sandbox_id)
    console.filter_by("zz")
    console.shows("No sandbox matches")


def test_a_selection_is_paused_resumed_forked_and_killed_only_when_confirmed(fake, console_of):
    spared, *chosen = (fake.create(metadata={"run": "7", "seed": str(n)}) for n in range(3))
    console = console_of(fake, "/sandboxes").sign_in()
    for sandbox in chosen:
        console.page.get_by_label(f"Select {sandbox.sandbox_id}").check()
    console.press("Pause")
    console.shows("Paused 2 sandboxes.")
    assert [state_of(fake, each) for each in (spared, *chosen)] == ["running", "paused", "paused"]
    expect(console.page.locator(".badge.info")).to_have_count(2)
    console.photograph("sandboxes")
    console.press("Resume")
    console.confirm("Resume")
    assert [state_of(fake, each) for each in chosen] == ["running", "running"]
    console.press("Fork")
    console.page.get_by_label("Forks of each").fill("2")
    console.confirm("Fork")
    console.has_rows(7)
    console.press("Kill")
    console.photograph("kill")
    # The button that has the focus is the harmless one.
    console.page.keyboard.press("Enter")
    expect(console.page.get_by_role("dialog")).to_have_count(0)
    assert len(fake.sandbox_ids()) == 7
    console.press("Kill")
    console.confirm("Kill")
    console.has_rows(5)
    assert not {each.sandbox_id for each in chosen} & set(fake.sandbox_ids())


def test_a_key_sees_only_its_own_and_is_told_of_its_quota_and_its_revocation(own_fake, console_of):
    server = own_fake()
    operators = server.create(metadata={"whose": "operators"})
    operators.create_snapshot(name="secret-name")
    admin = console_of(server, "/keys").sign_in()
    admin.shows("There is only the operator's key")
    admin.press("Create a key")
    admin.page.get_by_label("Name", exact=True).fill("ann")
    admin.page.get_by_label("Sandboxes", exact=True).fill("1")
    admin.press("Create")
    key = admin.page.get_by_label("API key").input_value()
    admin.confirm("Done")
    hers = server.create(api_key=key)
    admin.shows("1 of 1")
    admin.photograph("keys")

    console = console_of(server).sign_in(key)
    expect(console.page.locator(".figures dd").first).to_have_text("1")
    console.lacks("Nodes")
    console.lacks("Keys")
    for view in ("/tree", "/templates/disk", "/sandboxes"):
        console.open(view).shows(hers.sandbox_id)
        console.lacks(operators.sandbox_id)
        console.lacks("secret-name")
    console.open(f"/sandboxes/{operators.sandbox_id}").shows("no such sandbox")
    console.open("/keys").shows("only the operator's key")
    console.open(f"/sandboxes/{hers.sandbox_id}").press("Fork")
    console.confirm("Fork")
    console.shows("has used 1 of its quota of 1")

    admin.press("Quotas")
    admin.page.get_by_role("dialog").get_by_label("Sandboxes", exact=True).fill("5")
    admin.confirm("Save")
    admin.shows("1 of 5")
    admin.press("Revoke")
    admin.confirm("Revoke")
    console.shows("no longer accepts your key")


def test_a_long_transcript_opens_at_its_end_and_can_be_searched(fake, fake_sandbox, console_of):
    with pytest.raises(CommandExitException):
        fake_sandbox.commands.run("echo needle >&2; exit 3")
    start = fake_sandbox.create_snapshot()
    for number in range(110):
        fake_sandbox.files.write(f"file-{number}", "x")
    console = console_of(fake, f"/sandboxes/{fake_sandbox.sandbox_id}").sign_in()
    console.shows("Page 2 of 2, 113 steps")
    body = {"command": ["echo", "the latest"]}
    fake.request("POST", f"/sandboxes/{fake_sandbox.sandbox_id}/run", json=body).raise_for_status()
    console.shows("echo 'the latest'")
    steps = console.page.locator(".steps li")
    console.page.get_by_label("Only failures").check()
    expect(steps).to_have_text([re.compile("exit 3needle")])
    console.page.get_by_label("Only failures").uncheck()
    console.page.get_by_label("Find in the transcript").press_sequentially("FILE-10")
    expect(steps).to_have_count(11)
    console.page.get_by_label("Find in the transcript").clear()
    sdk.rewind(fake_sandbox, start)
    console.page.get_by_label("Hide what was rewound").check()
    expect(steps).to_have_count(4)
    fake_sandbox.kill()
    console.shows("Ended because it was killed")


def test_the_tree_shows_where_branches_parted_and_starts_rewinds_and_prunes(own_fake, console_of):
    fake = own_fake()
    parent = fake.create(metadata={"run": "7"})
    parent.files.write("state", "first")
    start = sdk.snapshot(parent, name="start")
    early, scored = parent.fork(count=2, timeout=900)
    best = sdk.snapshot(scored, name="best", metadata={"score": "0.75", "step": "1"})
    parent.files.write("state", "second")
    sdk.snapshot(parent, name="later")
    (late,) = parent.fork(count=1, timeout=900)
    for member in ("db", "app"):
        fake.request("POST", "/v2/sandboxes", json={"group": {"name": "shop", "member": member}})
    fake.request("POST", "/groups/shop/snapshots", json={"name": "saved"}).raise_for_status()
    early.kill()

    console = console_of(fake, f"/tree?selected={late.sandbox_id}").sign_in()
    selected = console.page.locator("[aria-selected=true] strong")
    expect(selected).to_have_text(late.sandbox_id)
    console.page.get_by_role("tree").focus()
    for ancestor in (parent.sandbox_id, "later", "start", "base"):
        console.page.keyboard.press("ArrowLeft")
        expect(selected).to_have_text(ancestor)
    # It was forked before its parent took "later".
    expect(console.item(early.sandbox_id)).to_have_attribute("aria-level", "3")
    expect(console.item("best")).to_have_text("best0.75snapshot · step=1")
    console.item("saved:db").click()
    expect(console.page.locator(".kin")).to_have_count(2)
    console.item("best").click()
    console.photograph("tree")
    console.filter_by("score=0.75")
    expect(console.page.get_by_role("treeitem")).to_have_count(3)

    console.item("start").click()
    console.press("Rewind")
    console.page.get_by_label("The sandbox's ID").fill("none")
    console.press("Rewind")
    expect(console.page.get_by_role("dialog")).to_contain_text("no such sandbox")
    console.page.get_by_label("The sandbox's ID").fill(parent.sandbox_id)
    console.confirm("Rewind")
    assert parent.files.read("state") == "first"
    console.item("best").click()
    console.press("Prune")
    console.shows("Delete 1 snapshot?")
    console.confirm("Delete")
    assert best.snapshot_id not in fake.snapshot_ids()
    console.open(f"/tree?selected={start.snapshot_id}").press("Start a sandbox")
    console.confirm("Start")
    console.page.wait_for_url("**/sandboxes/*")
    assert fake.connect(console.page.url.rpartition("/")[2]).files.read("state") == "first"


def test_a_builds_log_grows_as_it_runs_and_a_failure_names_its_cause(fake, console_of):
    console = console_of(fake, "/templates/builds").sign_in()
    console.shows("This key has built nothing yet")
    build = fake.request("POST", "/v3/templates", json={"name": "broken"}).json()
    console.follow("broken:default")
    console.shows("The log is empty")
    steps = [{"type": "RUN", "args": [command]} for command in ("echo compiling", "exit 7")]
    path = f"/v2/templates/{build['templateID']}/builds/{build['buildID']}"
    fake.request("POST", path, json={"fromTemplate": "base", "steps": steps}).raise_for_status()
    expect(console.page.get_by_role("alert")).to_contain_text("7")
    logged = fake.request("GET", f"{path.removeprefix('/v2')}/status").json()["logs"]
    expect(console.page.locator(".log li span")).to_have_text(logged)
    console.photograph("build")

    fake.build(Template().from_template("base").run_cmd("echo a >f"), "task")
    console.open("/templates/disk").shows("Deleting it frees")
    console.photograph("disk")
    console.follow("Ready")
    console.has_rows(2)
    console.photograph("templates")
    console.page.get_by_role("row", name="task").get_by_role("button", name="Delete").click()
    console.confirm("Delete")
    assert fake.template_names() == ["base"]


def test_what_users_and_guests_write_stays_text(fake, console_of):
    sandbox = fake.create(metadata={MARKUP: MARKUP})
    sandbox.files.write(MARKUP, MARKUP)
    sandbox.commands.run(f"cat '{MARKUP}'")
    sdk.snapshot(sandbox, name="marked", metadata={"score": MARKUP})
    console = console_of(fake).sign_in()
    page = f"/sandboxes/{sandbox.sandbox_id}"
    for view in ("/sandboxes", "/tree", page, f"{page}/files"):
        console.open(view).shows(SHOWN)
        expect(console.page.locator("img, #injected")).to_have_count(0)
    console.follow(SHOWN)
    expect(console.page.locator("pre.file")).to_have_text(SHOWN)
    with console.page.expect_download() as download:
        console.press("Download")
    assert download.value.path().read_text() == MARKUP
    assert console.page.evaluate("window.pwned") is None


def test_the_policy_stops_markup_scripts_and_other_hosts(fake, fake_sandbox, console_of):
    fake_sandbox.files.write("evil.js", "window.pwned = 1")
    console = console_of(fake).sign_in()
    console.shows("Overview")
    refused = console.page.evaluate(
        """async (signed) => {
            const fails = (act) => Promise.resolve().then(act).then(() => false, () => true);
            return [
                await fails(() => { document.body.innerHTML = "<b>"; }),
                await fails(() => { document.createElement("script").src = signed; }),
                await fails(() => import(signed)),
                await fails(() => new Worker(signed)),
                await fails(() => fetch(`//localhost:${location.port}/health`, {mode: "no-cors"})),
            ];
        }""",
        fake_sandbox.download_url("evil.js"),
    )
    assert refused == [True] * 5
    assert console.page.evaluate("window.pwned") is None
    eventually(lambda: console.page.evaluate("1") and "connect-src" in " ".join(console.errors))
    console.context.close()
    console.errors.clear()
    console.requested.clear()


def test_a_lost_connection_shows_and_mends_itself(own_fake, console_of):
    server = own_fake()
    sandbox = server.create()
    console = console_of(server, "/sandboxes").sign_in()
    console.shows(sandbox.sandbox_id)
    server.stop()
    console.shows("The connection to the server is lost")
    console.shows(sandbox.sandbox_id)
    server.start()
    console.lacks("The connection to the server is lost")
    expect(console.page.locator("tbody .badge")).to_have_text("paused")


def test_no_view_is_wider_than_a_phone_and_dark_is_dark(fake, fake_sandbox, console_of):
    fake_sandbox.commands.run(f"echo {'long' * 100}")
    sdk.snapshot(fake_sandbox, metadata={"note": "long" * 100})
    phone = {"viewport": {"width": 375, "height": 740}, "color_scheme": "dark"}
    console = console_of(fake, **phone).sign_in()
    views = {
        "": "Pools",
        "/sandboxes": fake_sandbox.sandbox_id,
        f"/sandboxes/{fake_sandbox.sandbox_id}": "exit 0",
        f"/tree?selected={fake.snapshot_ids()[0]}": "Prune",
        "/tree/compare": "Choose two sides",
        "/templates": "base",
        "/templates/disk": "Reserve",
        "/keys": "Create a key",
        "/nowhere": "no such page",
    }
    for number, (view, text) in enumerate(views.items()):
        console.open(view).shows(text)
        console.photograph(f"phone-{number}")
        assert console.page.evaluate("document.documentElement.scrollWidth") == 375, view
    body = console.page.locator("body")
    expect(body).to_have_css("background-color", "rgb(15, 18, 24)")
    console.page.get_by_label("Theme").select_option("light")
    console.page.reload()
    expect(body).to_have_css("background-color", "rgb(246, 247, 249)")


def test_a_gateway_serves_it_for_the_whole_cluster(tmp_path, console_of):
    with contextlib.closing(FakeCluster(tmp_path)) as cluster:
        sandboxes = [cluster.add_node().create() for _ in range(2)]
        sandboxes[1].files.write("note", "on the second node")
        console = console_of(cluster.add_gateway()).sign_in()
        figures = console.page.locator(".figures dd")
        expect(figures).to_have_text(["2", "0", "0", "2", re.compile(r"\d m?s"), "0"])
        console.has_rows(2)
        console.follow("Tree")
        expect(console.page.get_by_role("treeitem")).to_have_count(3)
        console.open(f"/sandboxes/{sandboxes[1].sandbox_id}/files").follow("note")
        console.shows("on the second node")
        console.context.close()
