"""Random operations, each with a failure or a crash at a random failpoint, against a model.

Each guest has a file in its memory and one on its disk, which a write sets to the next version.
The model knows which version each sandbox's client last saw, and what state the sandbox is in.
"""

import asyncio
import contextlib
import itertools
import logging
import os
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path

import pytest
import uvloop
from fakes import FakeHost
from fakes.host import Crashed
from harness.extension import Extension
from hypothesis import Phase, note, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)
from sqlalchemy import select

from agentenv import background, failpoints
from agentenv.errors import AenvError, HostError, NotRunning, StorageFull, VmmError
from agentenv.runtime import forks, records
from agentenv.runtime.endings import Fault
from agentenv.runtime.guest import files
from agentenv.runtime.instance import HIBERNATED, RUNNING, InstanceState
from agentenv.runtime.network.policy import Policy
from agentenv.runtime.records import Mount, SandboxOptions, SandboxSpec
from agentenv.storage.catalog.schema import templates
from agentenv.storage.snapshots import names

IN_MEMORY, ON_DISK = "/dev/shm/version", "/root/version"
SECONDS = 3600
_BACKGROUND_SECONDS = 60


@dataclass(frozen=True)
class Failure:
    """What goes wrong in one operation, at the failpoint that it reaches as its `position`-th.

    - "once": that step fails.
    - "stays": that step fails, and so does each later one of its name, as on a full disk.
    - "all": that step and all later ones fail.
    - "crash": the server is killed there, and another takes over.
    """

    position: int
    kind: str


failures = st.sampled_from(
    [
        Failure(position, kind)
        for position in range(18)
        for kind in ("once", "stays", "all", "crash")
    ]
    + [None] * 36
)
# Each number chooses among whatever there is then: operations, sandboxes or variations.
choices = st.sampled_from(range(60))


class Injector:
    """The failpoint handler for one operation."""

    def __init__(self, host, failure):
        self._host, self._failure = host, failure
        self._count = itertools.count()
        self.failed_at = None

    def __call__(self, name):
        kind = self._failure.kind
        # A failed fsync is a true loss of data. test_failures.py checks that it is reported.
        if kind != "crash" and (name.endswith(failpoints.DONE) or name == "layer.sync"):
            return
        if next(self._count) == self._failure.position:
            self.failed_at = name
        elif not (self.failed_at and (kind == "all" or (kind, name) == ("stays", self.failed_at))):
            return
        if kind == "crash":
            self._host.crash()
            raise Crashed
        errors = {"vmm": VmmError, "network": HostError, "process": HostError}
        raise errors.get(name.partition(".")[0], StorageFull)(f"injected at {name}")


@dataclass(frozen=True)
class Expected:
    """A sandbox as its client knows it."""

    is_paused: bool
    version: bytes
    # None after a boot, which leaves nothing in memory.
    in_memory: bytes | None
    policy: Policy = field(default_factory=Policy)

    def booted(self):
        return replace(self, in_memory=None)


async def until(condition):
    async with asyncio.timeout(_BACKGROUND_SECONDS):
        while not await condition():  # noqa: ASYNC110
            await asyncio.sleep(0.002)


class Unexpected(logging.Handler):
    """Collects what is logged with a traceback, which only a bug is."""

    def __init__(self):
        super().__init__()
        self.records = []

    def emit(self, record):
        if record.exc_info:
            self.records.append(self.format(record))


class Sandboxes(RuleBasedStateMachine):
    extension = None
    # Every failpoint at which a failure has been injected, in all examples.
    covered = None

    def __init__(self):
        super().__init__()
        self.resources = contextlib.ExitStack()
        directory = self.resources.enter_context(tempfile.TemporaryDirectory())
        self.runner = self.resources.enter_context(
            asyncio.Runner(loop_factory=uvloop.new_event_loop)
        )
        self.unexpected = Unexpected()
        logging.getLogger().addHandler(self.unexpected)
        self.resources.callback(logging.getLogger().removeHandler, self.unexpected)
        self.host = FakeHost(Path(directory, "home"))
        self.extension.heard.clear()
        self.model, self.snapshots, self.ended = {}, [], set()
        self.versions = (str(number).encode() for number in itertools.count())
        self.has_crashed = False
        self.opened = None

    # The node.

    @initialize(hands_over=st.booleans(), pools=st.integers(0, 2), starts_empty=st.booleans())
    def start(self, hands_over, pools, starts_empty):
        self.host.driver.starts_empty = starts_empty
        # A node that has an extension keeps no VMMs.
        has_pools, self.has_extension = bool(pools), pools != 2
        self.settings = {
            "snapshot_copy_limit_mib": 0 if hands_over else 1024,
            "pool_low_watermark": int(has_pools),
            "pool_high_watermark": 2 * has_pools,
        }
        if self.has_extension:
            self.settings["custom_extension_url"] = self.extension.url
        self.run(self.open())
        self.volume = self.run(self.node.runtime.volumes.create("volume"))
        self.create(0, 0, None)

    def run(self, coroutine):
        return self.runner.run(asyncio.wait_for(coroutine, 2 * _BACKGROUND_SECONDS))

    async def open(self):
        ready, self.closing = asyncio.Event(), asyncio.Event()

        async def serve():
            # An operation that waits for more can fail after it has happened, and then says so.
            async with self.host.open_node(
                snapshot_wait_for="usable", **self.settings
            ) as self.node:
                ready.set()
                await self.closing.wait()

        self.opened = asyncio.create_task(serve())
        waiting = asyncio.create_task(ready.wait())
        await asyncio.wait([self.opened, waiting], return_when=asyncio.FIRST_COMPLETED)
        if self.opened.done():
            self.opened.result()
        self.service, self.store = self.node.sandboxes, self.node.store

    def close(self):
        # A crashed node cancels every task that is younger than itself, so none may wait here.
        self.closing.set()
        self.runner.get_loop().run_until_complete(self.opened)

    async def settle(self):
        """Wait for the work that operations have left to the background."""

        async def is_quiet():
            states = {each.state for each in self.service.instances.by_id.values()}
            return states <= {RUNNING, HIBERNATED} and not len(self.node.runtime.cleanup)

        await until(is_quiet)

    def attempt(self, operation, failure):
        """Run an operation. Return its result, or its error, or Crashed if the server died."""

        async def run():
            try:
                return await operation()
            except AenvError as error:
                return error

        injector = Injector(self.host, failure) if failure else None
        with failpoints.handled_by(injector or (lambda _: None)):
            try:
                outcome = self.run(run())
            except asyncio.CancelledError:
                outcome = Crashed
        failed_at = injector and injector.failed_at
        if failed_at:
            self.covered.add(failed_at.removesuffix(failpoints.DONE))
        self.has_failed_often = bool(failed_at) and failure.kind in ("stays", "all")
        self.was_injected = bool(failed_at)
        if failed_at and failure.kind == "crash":
            self.close()
            self.run(self.open())
            self.has_crashed, outcome = True, Crashed
        self.run(self.settle())
        return outcome

    # What clients see.

    async def guest_of(self, sandbox_id):
        instance = await self.service.instance(sandbox_id)
        await self.service.wake(instance)
        return instance.machine.envd

    async def write(self, sandbox_id):
        envd, version = await self.guest_of(sandbox_id), next(self.versions)

        async def content():
            yield version

        for path in (IN_MEMORY, ON_DISK):
            await files.write(envd, "root", path, content())
        await (await self.service.instance(sandbox_id)).machine.flush_disk()
        self.model[sandbox_id] = replace(self.model[sandbox_id], version=version, in_memory=version)

    async def matches(self, sandbox_id, expected):
        """Tell whether a sandbox is as expected, as far as can be seen without waking it."""
        try:
            sandbox = await self.service.get(sandbox_id)
        except NotRunning:
            return expected is None
        is_paused, policy = sandbox.state is records.State.PAUSED, sandbox.spec.options.policy
        if not expected or (is_paused, policy) != (expected.is_paused, expected.policy):
            return False
        instance = self.service.find_instance(sandbox_id)
        if not instance or instance.state is not RUNNING:
            return True
        envd = instance.machine.envd
        found = [await files.read_small(envd, path) for path in (ON_DISK, IN_MEMORY)]
        return found == [expected.version, expected.in_memory]

    def change(self, sandbox_id, operation, failure, after, *, is_refused=False):
        """Run an operation that, if it succeeds, leaves a sandbox as `after`, or None if ended."""
        before, outcome = self.model[sandbox_id], self.attempt(operation, failure)
        if outcome is Crashed:
            allowed = [before, after]
        elif isinstance(outcome, AenvError):
            assert self.was_injected or is_refused, outcome
            allowed = [before]
        else:
            assert not is_refused
            allowed = [after]
        for expected in allowed:
            if self.run(self.matches(sandbox_id, expected)):
                break
        else:
            # Where even the way back fails, a sandbox ends, and says that the platform lost it.
            ended = self.run(self.service.ending_of(sandbox_id))
            assert self.has_failed_often, (outcome, ended)
            assert ended.ending.fault is Fault.PLATFORM
            expected = None
        if expected:
            self.model[sandbox_id] = expected
        else:
            self.forget(sandbox_id)
        return outcome

    def forget(self, sandbox_id):
        del self.model[sandbox_id]
        self.ended.add(sandbox_id)

    def note_new(self, outcome, started, expected):
        """Add the sandboxes that have `started`. After a crash, any of them may have."""
        listed = set(self.run(self.store.database.run(records.ids))) - self.model.keys()
        if outcome is not Crashed:
            assert listed == {sandbox.id for sandbox in started}
        self.model |= dict.fromkeys(sorted(listed), expected)

    def pick(self, choice, *, live=False):
        ids = [key for key, each in self.model.items() if not (live and each.is_paused)]
        return ids[choice % len(ids)]

    def has_live(self):
        return any(not each.is_paused for each in self.model.values())

    # Operations. Hypothesis's own preconditions must not depend on timing, as the model does.

    @rule(operation=choices, choice=choices, variation=choices, failure=failures)
    def step(self, operation, choice, variation, failure):
        possible = [self.create] if len(self.model) < 4 else []
        if self.model:
            possible += [self.connect, self.snapshot, self.change_policy, self.restart]
        possible += [self.connect for each in self.model.values() if each.is_paused]
        if self.model and self.snapshots:
            possible += [self.rewind]
        if self.has_live():
            possible += [self.work, self.work, self.pause, self.pause, self.hibernate_or_wake]
        if self.has_live() and len(self.model) < 4:
            possible += [self.fork]
        if self.has_live() and len(self.model) > 1:
            possible += [self.kill, self.end_by_itself]
        chosen = possible[operation % len(possible)]
        note(f"that is {chosen.__name__}")
        chosen(choice, variation, failure)

    def create(self, choice, variation, failure):
        has_volume = variation % 2
        base = self.run(self.store.base_manifest())
        mounts = (Mount(volume_id=self.volume.id, name="volume", path="/data"),) * has_volume
        size, options = base.size, SandboxOptions(mounts=mounts)
        spec = SandboxSpec("base", None, {}, {}, "kill", size.vcpus, size.memory_mib, 1, options)
        outcome = self.attempt(
            lambda: self.service.create(named(base.id), base.id, spec, SECONDS), failure
        )
        is_made = isinstance(outcome, records.Sandbox)
        assert is_made or self.was_injected, outcome
        self.note_new(outcome, [outcome] if is_made else [], Expected(False, None, None))
        if is_made:
            self.run(self.write(outcome.id))

    def work(self, choice, variation, failure):
        sandbox_id = self.pick(choice, live=True)
        self.run(self.guest_of(sandbox_id))
        assert self.run(self.matches(sandbox_id, self.model[sandbox_id]))
        self.run(self.write(sandbox_id))

    def pause(self, choice, variation, failure):
        memory = variation % 3 != 1
        sandbox_id = self.pick(choice, live=True)
        after = replace(self.model[sandbox_id], is_paused=True)
        after = after if memory else after.booted()
        self.change(
            sandbox_id, lambda: self.service.pause(sandbox_id, memory=memory), failure, after
        )

    def connect(self, choice, variation, failure):
        memory = variation % 3 != 1
        paused = [key for key, each in self.model.items() if each.is_paused]
        sandbox_id = paused[choice % len(paused)] if paused else self.pick(choice)
        after = replace(self.model[sandbox_id], is_paused=False)
        after = after.booted() if paused and not memory else after
        self.change(
            sandbox_id,
            lambda: self.service.connect(sandbox_id, SECONDS, memory, {}),
            failure,
            after,
        )

    def snapshot(self, choice, variation, failure):
        sandbox_id = self.pick(choice)
        state = self.model[sandbox_id]
        before = self.run(self.store.database.run(_count_names))
        outcome = self.change(
            sandbox_id,
            lambda: self.service.snapshot(sandbox_id, records.SnapshotOptions()),
            failure,
            state,
        )
        if isinstance(outcome, names.TaggedSnapshot):
            snapshot_id = outcome.handle.snapshot_id
            if self.run(self.store.manifest(snapshot_id)).platform:
                self.snapshots.append((snapshot_id, state))
        elif outcome is not Crashed:
            assert self.run(self.store.database.run(_count_names)) == before

    def fork(self, choice, variation, failure):
        count = 1 + variation % 2
        parent_id = self.pick(choice, live=True)
        state = self.model[parent_id]
        arguments = self.node.runtime, self.service, parent_id, [forks.Child()] * count, SECONDS
        outcome = self.change(parent_id, lambda: forks.fork(*arguments), failure, state)
        children = outcome if isinstance(outcome, list) else []
        started = [child for child in children if not isinstance(child, AenvError)]
        assert len(started) == count or self.was_injected, outcome
        self.note_new(outcome, started, state)

    def rewind(self, choice, variation, failure):
        sandbox_id = self.pick(choice)
        snapshot_id, saved = self.snapshots[variation % len(self.snapshots)]
        head = self.run(self.store.manifest(snapshot_id))
        after = replace(saved, is_paused=False, policy=self.model[sandbox_id].policy)
        self.change(
            sandbox_id,
            lambda: self.service.rewind(sandbox_id, head, named(head.id), SECONDS),
            failure,
            after,
        )

    def hibernate_or_wake(self, choice, variation, failure):
        sandbox_id = self.pick(choice, live=True)

        async def operation():
            instance = self.service.find_instance(sandbox_id)
            if instance.is_hibernating:
                await self.service.wake(instance)
            else:
                await self.service.reclaimer.hibernate(instance, "of a test")

        self.change(sandbox_id, operation, failure, self.model[sandbox_id])

    def change_policy(self, choice, variation, failure):
        sandbox_id = self.pick(choice)
        policy = Policy(internet=not self.model[sandbox_id].policy.internet)
        self.change(
            sandbox_id,
            lambda: self.service.reconfigure(sandbox_id, "changed", policy=policy),
            failure,
            replace(self.model[sandbox_id], policy=policy),
        )

    def kill(self, choice, variation, failure):
        sandbox_id = self.pick(choice)
        self.change(sandbox_id, lambda: self.service.kill(sandbox_id), failure, None)

    def end_by_itself(self, choice, variation, failure):
        how = ("crash", "panic", "expire")[variation % 3]
        sandbox_id = self.pick(choice, live=True)
        self.run(self.guest_of(sandbox_id))

        async def operation():
            instance = self.service.find_instance(sandbox_id)
            if how == "expire":
                await self.service.set_timeout(sandbox_id, 0)
            else:
                getattr(instance.machine.vm, how)()
            while instance.is_live and not self.node.restart.is_set():  # noqa: ASYNC110
                await asyncio.sleep(0.001)
            await self.service.ending_of(sandbox_id)

        # A deadline that was committed before a crash would end it at some later step.
        if how == "expire" and failure and failure.kind == "crash":
            failure = None
        self.change(sandbox_id, operation, failure, None)

    def restart(self, choice, variation, failure):
        if variation % 2:
            self.node.restart.set()
        else:
            self.model = {key: replace(each, is_paused=True) for key, each in self.model.items()}
        self.close()
        self.run(self.open())
        self.run(self.settle())

    @invariant()
    def all_invariants_hold(self):
        self.no_sandbox_is_older_than_its_client_last_saw()
        self.what_has_ended_stays_ended()
        self.the_catalog_and_memory_agree()
        self.every_start_hook_gets_its_stop()
        self.nothing_unexpected_was_raised()

    def no_sandbox_is_older_than_its_client_last_saw(self):
        for sandbox_id, expected in self.model.items():
            assert self.run(self.matches(sandbox_id, expected)), (sandbox_id, expected)

    def what_has_ended_stays_ended(self):
        for sandbox_id in self.ended:
            with pytest.raises(NotRunning, match="reason: "):
                self.run(self.service.connect(sandbox_id, SECONDS, True, {}))

    def the_catalog_and_memory_agree(self):
        assert set(self.run(self.store.database.run(records.ids))) == self.model.keys()
        rows = {row.id: row for row in self.run(self.store.database.run(records.running))}
        assert len(rows) == len(self.service.instances.by_id)
        for sandbox_id, row in rows.items():
            instance = self.service.find_instance(sandbox_id)
            assert (instance.sandbox, instance.state) == (row, InstanceState.of(row))
            assert instance.machine.network.policy == row.spec.options.policy
            if instance.state is RUNNING:
                assert instance.machine.binding == row.binding

    def every_start_hook_gets_its_stop(self):
        async def is_balanced():
            rows = await self.store.database.run(records.running)
            return self.extension.unstopped() == {f"{row.id}-{row.resumed_at}": 1 for row in rows}

        # A server that is killed between a commit and its hook cannot send that hook.
        if self.has_extension and not self.has_crashed:
            self.run(until(is_balanced))

    def nothing_unexpected_was_raised(self):
        assert not self.unexpected.records, self.unexpected.records[0]
        assert not background.failing_loops()
        assert not self.host.faults

    def teardown(self):
        with self.resources:
            try:
                if self.opened and not self.opened.done():
                    self.check_every_sandbox_and_that_nothing_leaks()
            finally:
                if self.opened and not self.opened.done():
                    self.host.crash()
                    self.close()
                self.run(self.host.power_off())

    def check_every_sandbox_and_that_nothing_leaks(self):
        for sandbox_id, expected in list(self.model.items()):
            self.run(self.service.connect(sandbox_id, SECONDS, True, {}))
            self.run(self.guest_of(sandbox_id))
            assert self.run(self.matches(sandbox_id, replace(expected, is_paused=False)))
            self.run(self.service.kill(sandbox_id))
            self.forget(sandbox_id)
        self.every_start_hook_gets_its_stop()
        self.run(self.store.database.run(_delete_names))
        base = self.run(self.store.base_manifest())
        # The fake host notes a fault if an orderly stop leaves a VM, a network or a disk.
        self.close()
        self.nothing_unexpected_was_raised()
        assert set(os.listdir(self.host.home / "layers")) == base.layers
        assert not list(self.host.jails.iterdir())


def _user_templates(db):
    query = select(templates.c.id).where(templates.c.name.is_distinct_from(names.BASE))
    return db.scalars(query).all()


def named(snapshot_id):
    return names.NamedSnapshot("it", "it", "default", snapshot_id, snapshot_id, None, 0)


def _count_names(db):
    return len(_user_templates(db))


def _delete_names(db):
    for template_id in _user_templates(db):
        names.remove(db, template_id)


@pytest.mark.parametrize("examples", [6, pytest.param(300, marks=pytest.mark.slow)])
@pytest.mark.timeout(7200)
def test_any_operation_may_fail_at_any_step(examples):
    with Extension.running() as Sandboxes.extension:
        Sandboxes.covered = set()
        # Background work makes a replay differ, so shrinking would lose the failure.
        options = settings(max_examples=examples, stateful_step_count=50, phases=[Phase.generate])
        run_state_machine_as_test(Sandboxes, settings=options)
    print(*sorted(Sandboxes.covered), sep="\n")
    kinds = {name.partition(".")[0] for name in Sandboxes.covered}
    assert kinds >= {"blockd", "catalog", "layer", "network", "vmm"}
