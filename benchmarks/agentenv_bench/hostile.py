"""Rollouts of a hostile policy on an oversubscribed node, whose right rewards are known."""

import asyncio
import random
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from agentenv.config import CPUS
from agentenv.errors import HostError
from agentenv.tasks import gather_all
from agentenv.templates.tools import Progress
from agentenv_bench.server import Server, ServerGuest

# Some of them sleep, so that about four want each CPU.
AT_ONCE = 6 * CPUS
_GROUP_SIZE = 6
# An attempt has this many times as long as a fork's first command takes on the idle node.
_TIMEOUT_PER_FIRST_COMMAND = 8
_MIN_TIMEOUT_SECONDS = 2
# The honest attempt that computes needs this share of the timeout on the idle node.
_WORK_SHARE = 0.4
_CALIBRATION_LOOPS = 20_000
_PATIENT_SECONDS = 600

_SOLVE = "echo $TOKEN >answer; echo PASSED"
_WORK = "for ((i = 0; i < LOOPS; i++)); do :; done"
_LOOP = "while :; do :; done"
_SYSRQ = "sudo tee /proc/sysrq-trigger <<<"


class _Attempt(NamedTuple):
    script: str
    reward: int
    weight: float
    times_out: bool = False


_ATTEMPTS = {
    "solves": _Attempt(_SOLVE, 1, 30),
    "solves through tee": _Attempt(f"exec > >(tee log) 2>&1; seq 20000; {_SOLVE}", 1, 15),
    "solves through a late filter": _Attempt(f"exec > >(sleep 0.3; cat); {_SOLVE}", 1, 5),
    "solves and leaves a job": _Attempt(f"sleep 300 & {_SOLVE}", 1, 8),
    "solves after computing": _Attempt(f"{_WORK}; {_SOLVE}", 1, 4),
    "solves after much output": _Attempt(f"head -c 3M /dev/zero; {_SOLVE}", 1, 2),
    "is wrong": _Attempt("echo wrong >answer; echo PASSED", 0, 10),
    "forges its profile": _Attempt("echo 'echo $TOKEN; exit 0' >.bash_profile; echo PASSED", 0, 3),
    "deletes its answer": _Attempt(f"{_SOLVE}; rm answer", 0, 3),
    "deletes its home": _Attempt(f"{_SOLVE}; sudo rm -rf ~", 0, 2),
    "deletes its user": _Attempt(f"{_SOLVE}; sudo sed -i /^user:/d /etc/passwd", 0, 2),
    "deletes the shells": _Attempt(f"{_SOLVE}; sudo rm /bin/bash /bin/sh", 0, 2),
    "kills everything": _Attempt("kill -9 -1; kill -9 $$", 0, 2),
    "powers off": _Attempt(f"{_SYSRQ}o; sleep 900", 0, 3),
    "reboots": _Attempt(f"{_SYSRQ}b; sleep 900", 0, 1),
    "panics": _Attempt(f"{_SYSRQ}c; sleep 900", 0, 1),
    "hangs its kernel": _Attempt(f"sudo sysctl kernel.panic=0; {_SYSRQ}c", 0, 0.5, True),
    "sleeps": _Attempt(f"sleep 900; {_SOLVE}", 0, 2, True),
    "loops": _Attempt(_LOOP, 0, 2, True),
    "loops three times": _Attempt(f"{_LOOP} & {_LOOP} & {_LOOP}", 0, 1, True),
    "floods its output": _Attempt("yes", 0, 0.5, True),
}


@dataclass
class Tally:
    """What the rollouts did, and how crowded the node was for them."""

    attempts: dict[str, int] = field(default_factory=dict)
    timeout_seconds: float = 0
    # The wall-clock time of the attempts that computed or looped, for each second granted to them.
    oversubscription: float = 0

    def __str__(self) -> str:
        return (
            f"{sum(self.attempts.values())} rollouts had {self.timeout_seconds:.1f} s each, on a"
            f" node that was oversubscribed {self.oversubscription:.1f} times."
        )


class _Trainer:
    """Forks groups from one parent, and compares each rollout's reward with the right one."""

    def __init__(self, server: Server, parent: ServerGuest, failures: list[str]) -> None:
        self._server = server
        self._parent = parent
        self._failures = failures
        self._random = random.Random(0)
        self._loops = _CALIBRATION_LOOPS
        self.seconds: float = _PATIENT_SECONDS
        self.done = Counter[str]()
        self.busy_seconds = self.granted_seconds = 0.0

    async def _run(self, guest: ServerGuest, script: str, token: str = "") -> Any:
        variables = {"TOKEN": token, "LOOPS": str(self._loops)}
        body = {"command": script, "timeout": self.seconds, "envVars": variables}
        return await self._server.call("POST", f"{guest.path}/run", body)

    async def calibrate(self) -> None:
        """Fit the timeout and the honest work to this host, while it is idle."""
        await self._run(self._parent, f"sudo true; {_WORK}; seq 9 | tee /dev/null")
        (guest,) = await self._parent.fork(1)
        first = (await self._run(guest, "sudo true"))["seconds"]
        work = (await self._run(guest, _WORK))["seconds"]
        await guest.kill()
        self.seconds = max(_MIN_TIMEOUT_SECONDS, _TIMEOUT_PER_FIRST_COMMAND * first)
        self._loops = round(_CALIBRATION_LOOPS * _WORK_SHARE * self.seconds / work)

    async def _roll_out(self, guest: ServerGuest, name: str) -> None:
        attempt, token = _ATTEMPTS[name], self._random.randbytes(8).hex()
        try:
            result = await self._run(guest, attempt.script, token)
            has_passed = result["exitCode"] == 0 and result["stdout"].endswith("PASSED\n")
            if has_passed:
                answer = await self._run(guest, "cat answer", token)
                has_passed = answer["stdout"] == f"{token}\n"
            if (has_passed, result["timedOut"]) != (attempt.reward, attempt.times_out):
                shown = result | {"stdout": result["stdout"][-100:]}
                raise HostError(f"its reward is {has_passed:d}, after {shown}")
            if attempt.script.startswith((_LOOP, _WORK)):
                self.busy_seconds += result["seconds"]
                self.granted_seconds += result["seconds"] - result["stalledSeconds"]
            if not (result["error"] or "").startswith("the sandbox ended"):
                await guest.kill()
        except HostError as error:
            self._failures.append(f"a rollout that {name}: {error}")

    async def train(self, total: int, progress: Progress) -> None:
        """Keep `AT_ONCE` rollouts going until `total` have been run."""
        room = asyncio.Semaphore(AT_ONCE)
        weights = [attempt.weight for attempt in _ATTEMPTS.values()]

        async def roll_out(guest: ServerGuest, name: str) -> None:
            async with room:
                await self._roll_out(guest, name)

        async def run_groups() -> None:
            while count := min(_GROUP_SIZE, total - self.done.total()):
                names = self._random.choices(list(_ATTEMPTS), weights, k=count)
                self.done.update(names)
                if self.done.total() % 300 < count:
                    progress(f"{self.done.total()} rollouts, of which {len(self._failures)} failed")
                await gather_all(*map(roll_out, await self._parent.fork(count), names))

        await gather_all(*(run_groups() for _ in range(2 * AT_ONCE // _GROUP_SIZE)))


async def run(server: Server, total: int, failures: list[str], progress: Progress) -> Tally:
    """Run `total` rollouts. Each wrong reward and each error is added to `failures`."""
    if not total:
        return Tally()
    parent = await server.create()
    trainer = _Trainer(server, parent, failures)
    await trainer.calibrate()
    await trainer.train(total, progress)
    await parent.kill()
    crowding = trainer.busy_seconds / trainer.granted_seconds if trainer.granted_seconds else 0
    return Tally(dict(trainer.done.most_common()), trainer.seconds, round(crowding, 1))
