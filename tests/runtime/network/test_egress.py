"""What guests can reach. Every address here is a mock's, in a namespace of the tests' own."""

import os
import signal
import socket
from pathlib import Path

import pytest
from e2b import CommandExitException, Template
from harness.guest import fork, output, script, serve_files
from harness.images import run
from harness.server import DNS_SERVER
from harness.waiting import eventually
from harness.world import ECHO, HOST, HOST_V6, OTHER, PRIVATE, PROXY, SHARED, V6

from agentenv import sdk
from agentenv.host.linux import NetworkNamespace
from agentenv.runtime.network import links

pytestmark = pytest.mark.usefixtures("world")

CLOSED = {"deny_out": ["0.0.0.0/0"]}


def reached(sandbox, *places):
    """Those of them that echo. Each is an address or a name, with perhaps a port."""
    knock = "exec 3<>/dev/tcp/$0/$1 && echo hi >&3 && read -r <&3"
    lines = [
        f"timeout 20 bash -c '{knock}' {host} {port} 2>/dev/null && echo {host}"
        for host, port in (place if isinstance(place, tuple) else (place, ECHO) for place in places)
    ]
    return output(sandbox, "\n".join([*lines, "true"])).split()


def fetched(sandbox, *requests):
    """What each of these arguments gets from curl."""
    lines = [f"curl -sfm 30 {request} || printf refused; echo" for request in requests]
    return output(sandbox, "\n".join(lines)).split("\n")


def uplink_address(server, sandbox):
    namespace = NetworkNamespace.of_process(server.vmm_of(sandbox))
    with namespace.entered():
        (address,) = [each for each in links.addresses() if each.startswith("198.1")]
    namespace.close()
    return address


@pytest.mark.parametrize("uplink", ["slirp4netns", "veth"])
def test_guests_reach_the_internet_and_only_the_private_places_that_are_opened(own_server, uplink):
    Path("/proc/sys/net/ipv4/ip_forward").write_text("1")
    server = own_server(
        API_ADDR="0.0.0.0:0",
        AENV_NETWORK_EGRESS_ALLOWED_PRIVATE=f"{PRIVATE[1]}:80",
        **({"AENV_NETWORK_UPLINK": uplink} if uplink == "veth" else {}),
        AENV_NETWORK_UPLINK_PROCESSES=3,
    )
    api = HOST, int(server.url.rpartition(":")[2])
    sandbox, sibling = server.create(network={"allow_out": ["0.0.0.0/0"]}), server.create()
    assert fetched(sandbox, "good.test", "-k https://other.test", PRIVATE[1]) == [
        *(f"good.test at ::ffff:{SHARED}", f"other.test at ::ffff:{OTHER}"),
        f"{PRIVATE[1]} at ::ffff:{PRIVATE[1]}",
    ]
    datagram = f"exec 3<>/dev/udp/{OTHER}/{ECHO}; echo hi >&3; timeout 20 head -1 <&3"
    assert output(sandbox, datagram) == "hi"

    serve_files(sibling, ECHO)
    run("ip", "address", "add", later := "203.0.113.1", "dev", "world")
    try:
        forbidden = (*PRIVATE, HOST, later, HOST_V6, V6, "10.254.1.1", "198.19.255.2")
        for each in forbidden[:-2]:
            socket.create_connection((each, ECHO)).close()
        assert reached(sandbox, *forbidden, api, uplink_address(server, sibling), OTHER) == [OTHER]
    finally:
        run("ip", "address", "delete", f"{later}/32", "dev", "world")
    refused = {f"tcp {each}:{ECHO}" for each in (*PRIVATE, HOST, "10.254.1.1")}
    assert refused | {"tcp {}:{}".format(*api)} <= server.refusals(sandbox).keys()
    assert server.refusals(sibling) == {}

    talk = f"exec 3<>/dev/tcp/{OTHER}/{ECHO}; echo up; read -r; echo still >&3; head -1 <&3"
    handle = sandbox.commands.run(talk, background=True, stdin=True, timeout=0)
    next(iter(handle))
    server.restart(signal.SIGKILL)
    again = sandbox.commands.connect(handle.pid)
    sandbox.commands.send_stdin(handle.pid, "\n")
    assert again.wait().stdout.endswith("still\n")
    assert reached(sandbox, "other.test") == ["other.test"]
    assert refused <= server.refusals(sandbox).keys()
    if uplink == "slirp4netns":
        os.kill(server.helpers()["network/uplink"], signal.SIGKILL)
        eventually(lambda: reached(sandbox, OTHER))
    server.stop()
    assert [name for _, name in socket.if_nameindex()] == ["lo", "world"]
    assert run("nft", "list", "ruleset") == b""


def test_with_the_internet_off_nothing_leaves_and_every_try_is_recorded(server, world):
    parent = server.create(allow_internet_access=False)
    (sandbox,) = fork(parent)
    world.questions.clear()
    assert reached(sandbox, OTHER, OTHER, "secret-1.good.test", (DNS_SERVER, 53)) == []
    output(sandbox, f"echo secret >/dev/udp/{DNS_SERVER}/53")
    output(sandbox, "RES_OPTIONS=use-vc getent ahostsv4 secret-2.good.test; true")
    sandbox.pause(keep_memory=False)
    assert reached(sandbox.connect(), OTHER) == []
    assert world.questions == []
    sandbox.kill()
    refusals = server.refusals(sandbox)
    assert refusals[f"tcp {OTHER}:{ECHO}"] == 3
    assert {f"udp {DNS_SERVER}:53", "dns secret-1.good.test", "dns secret-2.good.test"} <= set(
        refusals
    )
    assert (server.refusals(parent), parent.get_info().allow_internet_access) == ({}, False)


def test_an_allowed_domain_opens_no_other_at_the_same_address(server):
    sandbox = server.create(network={"allow_out": ["*.good.test", "other.test"], **CLOSED})
    assert fetched(
        sandbox,
        *("www.good.test", "-k https://www.good.test"),
        # The name decides where it goes.
        f"-k --resolve other.test:443:{SHARED} https://other.test",
        *("good.test", "rebound.good.test", SHARED, f"-H Host:evil.test {SHARED}"),
        f"-k --resolve evil.test:443:{SHARED} https://evil.test",
    ) == [
        *[f"www.good.test at ::ffff:{SHARED}"] * 2,
        f"other.test at ::ffff:{OTHER}",
        *["refused"] * 5,
    ]
    two = r"GET / HTTP/1.1\r\nHost: www.good.test\r\n\r\nGET / HTTP/1.1\r\nHost: evil.test\r\n\r\n"
    assert "evil" not in output(
        sandbox, f"exec 3<>/dev/tcp/{SHARED}/80; printf '{two}' >&3; cat <&3; true"
    )
    assert reached(sandbox, "other.test", DNS_SERVER) == ["other.test"]
    assert {"tcp evil.test:443", "tcp evil.test:80", "dns good.test"} <= set(
        server.refusals(sandbox)
    )


def test_a_denied_domain_is_refused_by_name_and_at_its_address(server):
    sandbox = server.create(network={"deny_out": ["evil.test", f"{OTHER}/31"]})
    evil = f"-k --resolve evil.test:443:{SHARED} https://evil.test"
    assert fetched(sandbox, "evil.test", evil, "other.test", "-k https://good.test") == [
        *["refused"] * 3,
        f"good.test at ::ffff:{SHARED}",
    ]


@pytest.mark.parametrize("allowed", [OTHER, "other.test"])
def test_a_change_reaches_open_connections_and_is_inherited(server, allowed):
    sandbox = server.create(network={"allow_out": [allowed], **CLOSED})
    chatter = f"""
        import socket, time
        connection = socket.create_connection(("{allowed}", {ECHO}))
        while connection.send(b"x") and connection.recv(1):
            print("echoed")
            time.sleep(0.1)
    """
    handle = sandbox.commands.run(script(chatter), background=True)
    next(iter(handle))
    sandbox.update_network({"allow_out": [SHARED], **CLOSED})
    with pytest.raises(CommandExitException, match="ConnectionResetError"):
        handle.wait()
    sandbox.pause()
    for each in (sandbox.connect(), *fork(sandbox)):
        assert reached(each, OTHER, SHARED) == [SHARED]
    sandbox.update_network({})
    assert reached(sandbox, OTHER) == [OTHER]


def test_the_operators_proxy_and_certificates_are_used_and_policy_still_holds(own_server, world):
    server = own_server(
        AENV_NETWORK_PROXY_URL=f"http://name:pass@{PRIVATE[0]}:{PROXY}",
        AENV_NETWORK_CA_CERTIFICATES_PATH=world.certificate,
    )
    server.build(Template().from_base_image().run_cmd("curl -sf https://other.test >built"), "t")
    sandbox = server.create("t", network={"allow_out": ["good.test"], **CLOSED})
    by_proxy = f"at ::ffff:{PRIVATE[0]}"
    assert sandbox.files.read("built") == f"other.test {by_proxy}"
    assert fetched(sandbox, "good.test", "https://good.test", "https://evil.test", OTHER) == [
        *[f"good.test {by_proxy}"] * 2,
        *["refused"] * 2,
    ]
    assert world.requests[-2][1]["Proxy-Authorization"] == "Basic bmFtZTpwYXNz"
    assert "pass" not in output(sandbox, "env")
    assert fetched(server.create(), PRIVATE[2], "rebound.good.test", "intranet") == ["refused"] * 3


def test_a_transcript_has_the_connections_that_were_refused_or_failed(sandbox):
    assert (
        fetched(sandbox, "good.test", "no-such.test", f"{OTHER}:9", PRIVATE[0])[1:]
        == ["refused"] * 3
    )
    steps = [step for step in sdk.transcript(sandbox) if step["kind"] == "connection"]
    assert {step["destination"]: step["outcome"] for step in steps} == {
        "dns no-such.test": "failed",
        f"tcp {OTHER}:9": "failed",
        f"tcp {PRIVATE[0]}:80": "refused",
    }
