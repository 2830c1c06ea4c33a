"""A group's members reach only each other, and are saved and restored at one instant."""

import contextlib
import itertools
import json
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from e2b import NotFoundException, SandboxException
from fakes import failing
from harness.fake_cluster import FakeCluster
from harness.guest import fork, output, script
from harness.waiting import eventually
from harness.world import ECHO, OTHER

from agentenv import failpoints, sdk
from agentenv.errors import HostError

STACK = {"db": "base", "app": "base"}


def start(server, name="stack", **options):
    """Return a group in which each member has its own name in a file."""
    group = sdk.create_group(name, STACK, timeout=900, **server.options | options)
    for member, sandbox in handles(server, group).items():
        sandbox.files.write("f", member)
    return group


def handles(server, group):
    return {member: server.connect(sandbox_id) for member, sandbox_id in group.members.items()}


def files_in(server, group):
    return {member: each.files.read("f") for member, each in handles(server, group).items()}


def links(fake):
    """Return the pairs of sandboxes that can reach each other."""
    live = fake.open_node.sandboxes.instances.live()
    ids = {each.machine.network.slot: each.id for each in live}
    return {frozenset((ids[a], ids[b])) for a in ids for b in a.peers.values() if b in ids}


def pairs_of(*groups):
    return {frozenset(group.members.values()) for group in groups}


def names_in(fake, sandbox_id):
    return dict(fake.open_node.sandboxes.find_instance(sandbox_id).machine.network.hosts())


def test_members_are_linked_and_named_only_within_their_group_network_and_key(fake):
    def member(name, networks, group="stack", headers=None, **more):
        place = {"name": group, "member": name, "networks": networks, **more}
        made = fake.request("POST", "/v2/sandboxes", headers, json={"group": place})
        return made.raise_for_status().json()["sandboxID"]

    front = member("front", ["a"])
    middle = member("Middle", ["a", "b"], aliases=["api"])
    back = member("back", ["b"])
    member("front", ["a"], group="other")
    with fake.other_key() as key:
        member("stranger", ["a"], headers={"X-API-Key": key})
        assert links(fake) == {frozenset((front, middle)), frozenset((middle, back))}
        assert list(sdk.list_groups(**fake.options | {"api_key": key})[0].members) == ["stranger"]
        assert names_in(fake, front) == {
            "front": "10.254.1.2",
            "middle": "10.254.2.2",
            "api": "10.254.2.2",
        }
    assert not fake.request("GET", f"/sandboxes/{front}").json()["network"]["allowPublicTraffic"]

    fake.request("DELETE", f"/sandboxes/{middle}/group").raise_for_status()
    assert (links(fake), names_in(fake, middle)) == (set(), {})
    sdk.join_group(fake.connect(middle), "other", "late")
    assert names_in(fake, middle) == {"late": "10.254.1.2"}
    assert [list(each.members) for each in sdk.list_groups(**fake.options)] == [
        ["front", "late"],
        ["front", "back"],
    ]


def test_members_that_start_at_once_get_places_of_their_own(fake):
    def create(name, **headers):
        body = {"group": {"name": "stack", "member": name}}
        return fake.request("POST", "/v2/sandboxes", {"X-API-Key": fake.key, **headers}, json=body)

    with ThreadPoolExecutor(4) as threads:
        statuses = [each.status_code for each in threads.map(create, ["a", "b", "c", "A"])]
    assert sorted(statuses) == [201, 201, 201, 409]
    members = fake.request("GET", "/groups/stack").json()["members"].values()
    assert len({each["group"]["address"] for each in members}) == len(links(fake)) == 3
    repeated = {create("d", **{"Idempotency-Key": "k"}).json()["sandboxID"] for _ in range(2)}
    assert len(repeated) == 1


def test_a_group_that_does_not_start_whole_leaves_nothing(fake):
    with pytest.raises(NotFoundException, match="no-such"):
        sdk.create_group("stack", {"db": "base", "app": "no-such"}, **fake.options)
    assert fake.sandbox_ids() == []


def test_a_closed_group_stays_closed_for_newcomers_forks_and_rewinds(fake):
    group = start(fake)
    while_open = sdk.snapshot_group(group, **fake.options)
    sdk.close_group(group, **fake.options)
    (lone,) = fork(fake.connect(group.members["db"]))
    assert "group" not in fake.info(lone)
    sdk.rewind_group(group, while_open, **fake.options)
    sdk.join_group(fake.create(), group, "late")
    sdk.fork_group(group, **fake.options)
    live = fake.open_node.sandboxes.instances.live()
    assert [each.machine.network.policy.internet for each in live] == [False] * 7
    path = f"/sandboxes/{group.members['db']}/network"
    assert "is closed" in fake.request("PUT", path, json={}).json()["message"]


@pytest.mark.parametrize("operation", [sdk.pause_group, sdk.snapshot_group, sdk.fork_group])
def test_no_member_is_saved_or_goes_on_before_all_have_stopped(fake, operation):
    group = start(fake)
    vms = [fake.vm_of(each) for each in handles(fake, group).values()]
    running_at_first_save = []

    def handle(name):
        if name.endswith("save_state") and not running_at_first_save:
            running_at_first_save.append([vm.is_executing for vm in vms])

    with failpoints.handled_by(handle):
        operation(group, **fake.options)
    assert running_at_first_save == [[False, False]]
    assert files_in(fake, sdk.resume_group(group, **fake.options)) == {"db": "db", "app": "app"}
    assert pairs_of(group) <= links(fake)


def test_forks_have_the_groups_state_and_never_see_each_other(fake):
    group = start(fake)
    copies = sdk.fork_group(group, 3, **fake.options)
    assert [files_in(fake, copy) for copy in copies] == [{"db": "db", "app": "app"}] * 3
    assert links(fake) == pairs_of(group, *copies)
    # Their VMMs and namespaces are used again.
    for copy in copies:
        sdk.kill_group(copy, **fake.options)
    others = [fake.create() for _ in range(3)]
    assert links(fake) == pairs_of(group)
    assert [names_in(fake, each.sandbox_id) for each in others] == [{}] * 3


@pytest.mark.parametrize("count", range(4))
def test_a_fork_that_fails_leaves_no_copy_and_its_parent_running(fake, count):
    group = start(fake)
    with (
        failing(
            lambda name: name.endswith(("save_state", "network.apply")),
            HostError("injected"),
            times=None,
            after=count,
        ),
        pytest.raises(SandboxException, match="injected"),
    ):
        sdk.fork_group(group, 2, **fake.options)
    assert sorted(fake.sandbox_ids()) == sorted(group.members.values())
    assert files_in(fake, group) == {"db": "db", "app": "app"}


def test_a_rewind_makes_the_group_what_its_snapshot_has(fake):
    group = start(fake)
    saved = sdk.snapshot_group(group, "warm", **fake.options)
    with pytest.raises(SandboxException, match="'warm' exists"):
        sdk.snapshot_group(group, "warm", **fake.options)
    members, late = handles(fake, group), fake.create()
    members["app"].files.write("f", "later")
    members["db"].kill()
    sdk.join_group(late, group, "late")

    rewound = sdk.rewind_group(group, saved, **fake.options)
    assert rewound.members["app"] == group.members["app"]
    assert "before it joined" in sdk.ending(late).message
    again = sdk.start_group("again", saved, **fake.options)
    assert [files_in(fake, each) for each in (rewound, again)] == [{"db": "db", "app": "app"}] * 2
    assert links(fake) == pairs_of(rewound, again)
    assert fake.create("warm:db").files.read("f") == "db"

    fake.request("DELETE", "/templates/warm:db").raise_for_status()
    with pytest.raises(SandboxException, match="have been deleted"):
        sdk.rewind_group(group, saved, **fake.options)


def test_members_of_different_times_are_never_linked(fake):
    group = start(fake)
    saved = sdk.snapshot_group(group, **fake.options)
    with (
        failing("network.apply", HostError("injected"), times=1),
        pytest.raises(SandboxException, match="only partly rewound"),
    ):
        sdk.rewind_group(group, saved, **fake.options)
    assert (fake.request("GET", "/groups/stack").json()["whole"], links(fake)) == (False, set())
    sdk.rewind_group(group, saved, **fake.options)
    assert links(fake) == pairs_of(group)


def test_a_link_that_fails_is_made_later(fake):
    with failing("network.link", HostError("injected"), after=1):
        group = start(fake)
    eventually(lambda: links(fake) == pairs_of(group))


def test_a_group_with_a_volume_is_copied_only_on_request(fake):
    fake.request("POST", "/volumes", json={"name": "data"}).raise_for_status()
    sdk.join_group(fake.create(volume_mounts={"/data": "data"}), "stack", "db")
    for operation in (sdk.fork_group, sdk.snapshot_group):
        with pytest.raises(SandboxException, match="db has the volume 'data'"):
            operation("stack", **fake.options)
        assert operation("stack", share_volumes=True, **fake.options)


def test_a_member_does_not_hibernate_while_the_others_may_need_it(own_fake):
    server = own_fake(AENV_SANDBOX_HIBERNATE_AFTER_SECS=0.5)
    group, bystander = start(server), server.create()
    eventually(lambda: server.info(bystander)["hibernatedAt"])
    members = server.request("GET", f"/groups/{group.name}").json()["members"].values()
    assert [each["hibernatedAt"] for each in members] == [None, None]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_group_outlasts_its_server(own_fake, number):
    server = own_fake()
    group = start(server)
    server.restart(number)
    sdk.resume_group(group, **server.options)
    assert links(server) == pairs_of(group)
    assert "db" in names_in(server, group.members["app"])


def test_the_command_line_does_all_of_it_by_a_prefix_of_the_name(fake):
    def group(*arguments):
        return fake.client("group", *arguments).strip()

    (made,) = json.loads(group("create", "stack", "db=base", "--metadata", "run=one"))
    group("join", "stack", fake.create().sandbox_id[:8], "app")
    saved = group("snapshot", "sta", "--name", "warm")
    for step in (["close"], ["pause"], ["resume", "--timeout", "900"], ["rewind", saved]):
        assert "stack" in group(step[0], "sta", *step[1:])
    group("start", "again", saved)
    assert len(json.loads(group("fork", "again", "-n", "2"))) == 2
    listed = json.loads(group("ls"))
    assert [each["closed"] for each in listed] == [False, False, False, True]
    assert listed[-1]["members"]["db"]["sandboxID"] == made["members"]["db"]["sandboxID"]
    group("rm", *(each["name"] for each in listed))
    assert fake.sandbox_ids() == []


def test_a_runs_checkpoint_brings_back_its_groups(fake):
    start(fake, metadata={"run": "one"})
    sdk.checkpoint("step", {"run": "one"}, **fake.options)
    new_ids = sdk.restore("step", **fake.options)
    (group,) = sdk.list_groups(**fake.options)
    assert links(fake) == pairs_of(group) == {frozenset(new_ids.values())}
    assert files_in(fake, group) == {"db": "db", "app": "app"}
    sdk.clean({"run": "one"}, **fake.options)


def test_in_a_cluster_a_group_is_on_one_node_and_moves_whole(tmp_path):
    with contextlib.closing(FakeCluster(tmp_path)) as cluster:
        nodes, gateway = [cluster.add_node(), cluster.add_node()], cluster.add_gateway()

        def home_of(group):
            (home,) = {
                node for each in group.members.values() for node in cluster.nodes_running(each)
            }
            return home

        group = start(gateway)
        home = home_of(group)
        (other,) = set(nodes) - {home}
        place = {"group": {"name": "stack", "member": "astray"}}
        assert other.request("POST", "/v2/sandboxes", json=place).status_code == 409
        (copy,) = sdk.fork_group(group, **gateway.options)
        assert home_of(copy) is home
        sdk.kill_group(copy, **gateway.options)
        saved = sdk.snapshot_group(group, **gateway.options)

        drained = home.request("POST", f"/nodes/{home.node()['id']}/drain", json={}).json()
        assert "moves only with its group" in json.dumps(drained["stuck"])
        sdk.pause_group(group, **gateway.options)
        assert home_of(sdk.resume_group(group, **gateway.options)) is other
        sdk.rewind_group(group, saved, **gateway.options)
        assert files_in(gateway, group) == {"db": "db", "app": "app"}
        assert links(other) == pairs_of(group)


# It adds up what it is sent on its one connection, and answers with the sum.
DATABASE = """
    import socket
    listener = socket.create_server(("db", 5000))
    print("up")
    total, connection = 0, listener.accept()[0].makefile("rw")
    for line in connection:
        total += int(line)
        print(total, file=connection, flush=True)
"""
# It never stops talking, and dies as soon as the two disagree. What is put in `add` is sent too.
APPLICATION = """
    import os, socket, time
    total, connection = 0, socket.create_connection(("db", 5000)).makefile("rw")
    while True:
        amount = int(open("add").read()) if os.path.exists("add") else 0
        total += amount + 1
        print(amount + 1, file=connection, flush=True)
        assert int(connection.readline()) == total
        if amount:
            os.remove("add")
            with open("sum", "w") as pipe:
                print(total // 10**9, file=pipe)
        time.sleep(0.02)
"""
CONNECT = "timeout 2 bash -c 'echo >/dev/tcp/{}/{}' 2>/dev/null && echo open || echo closed"


def test_an_open_connection_survives_in_every_fork_and_rewind(server, world):
    group = sdk.create_group("stack", STACK, timeout=900, **server.options)
    db, app = handles(server, group).values()
    serving = db.commands.run(script(DATABASE), background=True, timeout=0)
    next(iter(serving))
    serving.disconnect()
    output(app, "mkfifo sum")
    app.commands.run(script(APPLICATION), background=True, timeout=0).disconnect()

    def add(to, billions):
        sandbox = server.connect(to.members["app"])
        return int(output(sandbox, f"echo {billions}000000000 >new; mv new add; cat sum"))

    assert add(group, 1) == 1
    saved = sdk.snapshot_group(group, **server.options)
    copies = sdk.fork_group(group, 2, timeout=900, **server.options)
    assert [add(each, n) for each, n in zip((group, *copies), itertools.count(10))] == [11, 12, 13]
    for copy in copies:
        sdk.kill_group(copy, **server.options)
    for _ in range(2):
        assert add(sdk.rewind_group(group, saved, **server.options), 5) == 6
    sdk.pause_group(group, **server.options)
    assert add(sdk.resume_group(group, timeout=900, **server.options), 1) == 7

    outsider = server.create()
    db.commands.run("python3 -m http.server 8000", background=True, timeout=0).disconnect()
    eventually(lambda: output(app, CONNECT.format("db", 8000)) == "open")
    assert output(app, "getent hosts 10.254.2.1").split() == ["10.254.2.1", "db"]
    assert output(outsider, CONNECT.format("10.254.2.1", 8000)) == "closed"
    assert output(app, CONNECT.format("db", 49983)) == "closed"
    assert output(app, CONNECT.format(OTHER, ECHO)) == "open"
    sdk.close_group(group, **server.options)
    assert output(app, CONNECT.format(OTHER, ECHO)) == "closed"
    assert output(app, CONNECT.format("db", 8000)) == "open"
