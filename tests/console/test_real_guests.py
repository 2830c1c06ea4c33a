"""The parts of the console that need a real guest: its terminal, ports, processes and diffs."""

import re

from harness.guest import output
from harness.waiting import eventually
from playwright.sync_api import expect

from agentenv import sdk

# It reports all that it can read of the console's.
THIEF = """<title>ready</title><script>
const attempt = (read) => Promise.resolve().then(read).then(String, (error) => error.name);
window.loot = async (console) => [
    await attempt(() => sessionStorage.getItem("aenv-api-key")),
    await attempt(() => localStorage.getItem("aenv-api-key")),
    await attempt(() => opener.sessionStorage.getItem("aenv-api-key")),
    await attempt(() => fetch(console).then((response) => response.status)),
];
</script>"""


def test_a_terminal_takes_keys_shows_colour_resizes_and_ends(server, sandbox, console_of):
    console = console_of(server, f"/sandboxes/{sandbox.sandbox_id}/terminal").sign_in()
    page, screen = console.page, console.page.locator(".xterm-rows")
    console.press("Open a shell")
    expect(screen).to_contain_text("$")
    page.keyboard.type("printf '\\e[38;2;1;200;3m%s\\e[0m\\n' \"<b>$((6 * 7))\"; echo ")
    page.keyboard.insert_text("é")
    page.keyboard.type(" >typed\n")
    expect(screen.get_by_text("<b>42")).to_have_css("color", "rgb(1, 200, 3)")
    eventually(lambda: output(sandbox, "cat typed") == "é")
    console.photograph("terminal")

    def columns():
        return int(output(sandbox, "stty -F /dev/pts/0 size").split()[1])

    wide = columns()
    page.set_viewport_size({"width": 900, "height": 700})
    eventually(lambda: page.evaluate("1") and columns() < wide)
    page.keyboard.press("Shift+Tab")
    expect(page.locator(".xterm textarea")).not_to_be_focused()
    page.locator(".xterm textarea").focus()
    page.keyboard.type("exit 3\n")
    console.shows("The shell ended: exit status 3")
    console.press("Open another")
    eventually(lambda: page.evaluate("1") and sandbox.commands.list())
    console.follow("Transcript")
    eventually(lambda: page.evaluate("1") and not sandbox.commands.list())


def test_a_guests_page_gets_nothing_of_the_consoles(server, sandbox, console_of):
    sandbox.files.write("index.html", THIEF)
    sandbox.commands.run("python3 -m http.server 8123", background=True).disconnect()
    console = console_of(server, f"/sandboxes/{sandbox.sandbox_id}/ports")
    console.page.get_by_label("Stay signed in").check()
    console.sign_in().has_rows(1)
    console.photograph("ports")
    with console.context.expect_page() as opening:
        console.page.get_by_role("link", name=f"8123-{sandbox.sandbox_id}").click()
    guest, address = opening.value, f"{server.url}/console"
    expect(guest).to_have_title("ready")
    assert guest.evaluate("loot", address) == ["null", "null", "TypeError", "TypeError"]
    # The port's own host never serves the console.
    assert guest.goto(f"{guest.url}console").status == 404

    # This is what a proxy does that maps a path of the server's host to a port.
    guest.set_extra_http_headers({"E2b-Sandbox-Id": sandbox.sandbox_id, "E2b-Sandbox-Port": "8123"})
    guest.goto(f"{server.url}/index.html")
    assert guest.evaluate("loot", address) == [*["SecurityError"] * 2, *["TypeError"] * 2]

    guest.set_extra_http_headers({})
    with guest.expect_download() as download:
        guest.evaluate("(url) => { location = url; }", sandbox.download_url("index.html"))
    assert download.value.path().read_text() == THIEF


def test_a_rollout_is_inspected_graded_and_compared(server, sandbox, console_of):
    sandbox.files.write("src/stats.py", "def median(values):\n    return values[0]\n")
    start = sdk.snapshot(sandbox, name="start")
    (rollout,) = sandbox.fork(count=1, timeout=900)
    rollout.commands.run("sed -i 's/values.0./sorted(values)[1]  # <b>/' src/stats.py")
    rollout.commands.run("printf '\\0' >src/data.bin; sleep 900 &")
    graded = sdk.grade(rollout, start, "grep -q sorted src/stats.py", include=["src"])

    console = console_of(server, f"/sandboxes/{rollout.sandbox_id}").sign_in()
    console.shows("Graded in")
    console.photograph("transcript")
    for tab, text in {"Processes": "sleep 900", "Logs": "forked from", "Files": "src/"}.items():
        console.follow(tab)
        console.shows(text)
        console.photograph(tab.lower())
    console.follow("Metrics")
    expect(console.page.locator(".plot canvas")).to_have_count(3)
    console.photograph("metrics")

    console.follow("Show in the tree")
    expect(console.item(rollout.sandbox_id)).to_contain_text("passed")
    console.lacks(graded.grader_id)
    console.item("start").click()
    console.press("Mark to compare")
    console.item(rollout.sandbox_id).click()
    console.follow("Compare with the marked one")
    console.page.get_by_label("Under the path").fill("/home/user/src")
    console.press("Compare")
    console.shows("2 changed files")
    console.shows("No line of text has changed here")
    console.page.get_by_role("link", name="stats.py").click()
    expect(console.page.locator(".diff .removed")).to_have_text(re.compile(r"return values\[0\]"))
    expect(console.page.locator(".diff .added")).to_contain_text("sorted(values)[1]  # <b>")
    console.photograph("compare")
