"""Random operations at once. Some order of them must explain each answer, and what is seen."""

import itertools
import os
import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import NamedTuple

import httpx
import pytest
from e2b import SandboxException
from harness.guest import output

AT_ONCE, MAX_SANDBOXES, MAX_SNAPSHOTS = 4, 3, 3
# It remembers the words that it reads, in nothing but its own memory.
KEEPER = (
    'while read w; do if [ "$w" = ask ]; then echo $all >/tmp/answer; else all="$all $w"; fi; done'
)
WEIGHTS = {
    "write": 4,
    "remember": 4,
    "pause": 3,
    "resume": 3,
    "snapshot": 3,
    "rewind": 3,
    "fork": 2,
    "create": 1,
    "kill": 1,
    "delete": 1,
    "doze": 1,
}


class Operation(NamedTuple):
    kind: str
    sandbox: str
    snapshot: str
    # What it writes, or names its snapshot.
    word: str

    @property
    def writes(self):
        return self.kind in ("write", "remember")


@dataclass(frozen=True)
class Guest:
    is_running: bool = True
    words: frozenset = frozenset()
    # Writes that were under way at a checkpoint.
    doubtful: frozenset = frozenset()


def applied(world, operation, status, made, others):
    """The model. It changes `world`, and says whether it allows that answer."""
    kind, key, snapshot, word = operation
    guest, saved = world.get(key), world.get(snapshot)
    beside = [each for each in others if each.sandbox == key]
    if kind == "create":
        world.update({made: saved} if made and saved else {})
        return status == (201 if saved else 404)
    if kind == "delete":
        return status == (204 if world.pop(snapshot, None) else 404)
    if operation.writes:
        if status == 200:
            if guest:
                world[key] = replace(guest, words=guest.words | {word})
            return bool(guest and guest.is_running)
        if any(each.kind in ("pause", "rewind", "kill") for each in beside):
            if guest:
                world[key] = replace(guest, doubtful=guest.doubtful | {word})
            return True
        return not (guest and guest.is_running)
    if not guest:
        return status == 404
    under_way = {each.word for each in beside if each.writes}
    copy = replace(guest, is_running=True, doubtful=guest.doubtful | under_way)
    match kind:
        case "pause":
            world[key] = replace(copy, is_running=False)
            return status == (204 if guest.is_running else 409)
        case "resume":
            world[key] = replace(guest, is_running=True)
            return status == (200 if guest.is_running else 201)
        case "snapshot":
            world[word] = copy
            return status == 201
        case "fork":
            world.update({made: copy} if made else {})
            return (status, bool(made)) == (201, True)
        case "rewind":
            world[key] = saved or guest
            return status == (200 if saved else 404)
        case "kill":
            del world[key]
    return status == 204


class Race:
    """Rounds of concurrent operations on real guests, which keep words on disk and in a process."""

    def __init__(self, server, seed):
        self.server, self.random, self.numbers = server, random.Random(seed), itertools.count()
        first = server.create(timeout=36000)
        first.files.make_dir("d")
        self._prepare(first)
        first.create_snapshot(name="s")
        self.handles = {first.sandbox_id: first}
        # Every state that is still possible. Snapshots' names begin with "s".
        self.worlds = [{first.sandbox_id: Guest(), "s": Guest()}]

    def _prepare(self, sandbox):
        output(sandbox, "mkfifo /tmp/answer")
        self.keeper = sandbox.commands.run(KEEPER, background=True, stdin=True, timeout=0)
        self.keeper.disconnect()

    def _remember(self, sandbox, word):
        sandbox.commands.send_stdin(self.keeper.pid, f"{word}\n", request_timeout=300)

    def _words_in(self, sandbox):
        self._remember(sandbox, "ask")
        return output(sandbox, "echo $(</tmp/answer) d/*").replace("d/", "").split()

    def _names(self):
        sandboxes = [each for each in self.worlds[0] if each[0] != "s"]
        return sandboxes, [each for each in self.worlds[0] if each[0] == "s"]

    def _draw(self):
        sandboxes, snapshots = self._names()
        if not sandboxes:
            return [Operation("create", "", "s", "")]
        weights = dict(WEIGHTS)
        if len(sandboxes) >= MAX_SANDBOXES:
            weights |= {"fork": 0, "create": 0, "kill": 4}
        weights["delete"] += 4 * (len(snapshots) > MAX_SNAPSHOTS)
        favourite, chosen = self.random.choice(sandboxes), []
        for kind in self.random.choices(list(weights), list(weights.values()), k=AT_ONCE):
            sandbox = self.random.choice([favourite] * 3 + sandboxes)
            # The first stays, to start again from.
            snapshot = self.random.choice(snapshots[kind == "delete" :] or ["s-none"])
            chosen.append(Operation(kind, sandbox, snapshot, f"s{next(self.numbers)}"))
        return chosen

    def _perform(self, operation):
        """Its status, and the sandbox that it made."""
        kind, key, snapshot, word = operation
        if operation.writes:
            try:
                if kind == "write":
                    self.handles[key].files.make_dir(f"d/{word}", request_timeout=300)
                else:
                    self._remember(self.handles[key], word)
            except (SandboxException, httpx.TransportError):
                return 502, None
            return 200, None
        path, life = f"/sandboxes/{key}", {"timeout": 36000}
        idle = {"hibernateAfterSeconds": 0.05 if int(word[1:] or 0) % 2 else None}
        method, path, body = {
            "pause": ("POST", f"{path}/pause", {}),
            "resume": ("POST", f"/v2{path}/connect", life),
            "snapshot": ("POST", f"{path}/snapshots", {"name": word}),
            "rewind": ("POST", f"{path}/rewind", {"snapshotID": snapshot, **life}),
            "fork": ("POST", f"{path}/fork", life),
            "create": ("POST", "/v2/sandboxes", {"templateID": snapshot, **life}),
            "kill": ("DELETE", path, None),
            "delete": ("DELETE", f"/templates/{snapshot}", None),
            "doze": ("PUT", f"{path}/hibernation", idle),
        }[kind]
        answer, made = self.server.request(method, path, json=body), None
        if answer.is_success and kind in ("create", "fork"):
            made = (answer.json()[0]["sandbox"] if kind == "fork" else answer.json())["sandboxID"]
            self.handles[made] = self.server.connect(made)
        print(*operation, answer.status_code, made or answer.text[:200] * answer.is_error)
        return answer.status_code, made

    def _keep(self, worlds, what):
        assert worlds, f"nothing explains {what}; it could have been {self.worlds}"
        self.worlds = list({frozenset(each.items()): each for each in worlds}.values())

    def play(self, operations):
        with ThreadPoolExecutor(len(operations)) as threads:
            played = list(zip(operations, threads.map(self._perform, operations), strict=True))
        print("--", [(each.kind, each.word, status) for each, (status, _) in played])
        tries = itertools.product(self.worlds, itertools.permutations(played))
        self._keep(
            [
                world
                for world, order in ((dict(world), order) for world, order in tries)
                if all(applied(world, each, *answer, operations) for each, answer in order)
            ],
            played,
        )
        listed = self.server.request("GET", "/v2/sandboxes").json()
        states = {each["sandboxID"]: each["state"] == "running" for each in listed}
        states |= {each.partition(":")[0]: True for each in self.server.snapshot_ids()}
        fits = [w for w in self.worlds if {k: each.is_running for k, each in w.items()} == states]
        self._keep(fits, states)
        touched = {each.sandbox for each in operations} | {made for _, (_, made) in played}
        for key in filter(states.get, touched):
            self._look_inside(key)

    def _look_inside(self, key):
        seen = self._words_in(self.handles[key])
        words = frozenset(seen) - {"*"}
        assert len(seen) == len(set(seen))
        self._keep(
            [
                world | {key: Guest(True, words, guest.doubtful - words)}
                for world in self.worlds
                if (guest := world[key]).words <= words <= guest.words | guest.doubtful
            ],
            f"{words} in {key}",
        )

    def run(self, rounds):
        for _ in range(rounds):
            self.play(self._draw())
        sandboxes, snapshots = self._names()
        for key in sandboxes:
            self.play([Operation("resume", key, "", "")])
        for name in snapshots:
            self.play([Operation("create", "", name, "")])


class FakeRace(Race):
    """The same on fake guests, whose memory is /dev/shm."""

    def _prepare(self, sandbox):
        pass

    def _remember(self, sandbox, word):
        sandbox.files.make_dir(f"/dev/shm/{word}", request_timeout=300)

    def _words_in(self, sandbox):
        output(sandbox, "sync")
        return [entry.name for path in ("d", "/dev/shm") for entry in sandbox.files.list(path)]


@pytest.mark.parametrize("copy_limit_mib", [0, 64])
def test_concurrent_operations_agree_with_the_model(own_fake, copy_limit_mib):
    server = own_fake(AENV_SNAPSHOT_COPY_LIMIT_MIB=copy_limit_mib, AENV_SNAPSHOT_MAX_DEPTH=4)
    FakeRace(server, copy_limit_mib).run(15)


@pytest.mark.system
def test_concurrent_operations_on_real_vms_agree_with_the_model(server):
    Race(server, 0).run(15)


@pytest.mark.slow
@pytest.mark.timeout(24 * 3600)
@pytest.mark.parametrize("copy_limit_mib", [0, 64])
def test_many_concurrent_operations_agree_with_the_model(own_server, copy_limit_mib):
    server = own_server(AENV_SNAPSHOT_COPY_LIMIT_MIB=copy_limit_mib, AENV_SNAPSHOT_MAX_DEPTH=4)
    seed, rounds = os.environ.get("AENV_TEST_SEED", "1"), os.environ.get("AENV_TEST_ROUNDS", "250")
    Race(server, f"{seed} {copy_limit_mib}").run(int(rounds))
