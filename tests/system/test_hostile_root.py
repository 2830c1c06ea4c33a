"""Whatever root in a guest does to its devices and its kernel, the platform is never to blame."""

import os
import re

import pytest
from harness.guest import fork, script

from agentenv import sdk

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3 * 3600)]


def reboot(command):
    return f"perl -e 'syscall(169, 0xfee1dead, 672274793, {command}, 0)'; sleep 900"


def outb(*pairs):
    write = "printf '\\x{:02x}' | dd of=/dev/port bs=1 seek={} status=none"
    return "; ".join(write.format(value, port) for port, value in pairs)


def unbind(driver, bus="virtio", again=False):
    rebind = f"echo $name >/sys/bus/{bus}/drivers/{driver}/bind" if again else ":"
    return (
        f"cd /sys/bus/{bus}/drivers/{driver}; for path in */driver; do name=${{path%/*}};"
        f" echo $name >unbind; {rebind}; done"
    )


def poke(body):
    """Run `body` on the registers of each virtio device, with no driver on any, and then reboot."""
    return script(
        f"""
        import ctypes, mmap, os, random, re
        os.dup2(os.open("/dev/console", os.O_WRONLY), 2)
        ctypes.CDLL(None).mlockall(1)
        random.seed(1)
        places = re.findall(r"(\\w+)-\\w+ : LNRO", open("/proc/iomem").read())
        memory, driver = os.open("/dev/mem", os.O_RDWR), "/sys/bus/platform/drivers/virtio-mmio"
        reboot = open("/proc/sysrq-trigger", "wb", 0)
        for name in os.listdir(driver):
            if name.startswith("LNRO"):
                open(f"{{driver}}/unbind", "wb", 0).write(name.encode())
        for start in sorted({{int(address, 16) for address in places}}):
            page = mmap.mmap(memory, 4096, offset=start & ~4095)
            registers = memoryview(page)[start & 4095 :].cast("I")
            def put(offset, value):
                registers[offset // 4] = value
            {body}
        assert places
        reboot.write(b"b")
        """
    )


SET_UP = "[put(*each) for each in ((0x70, 0), (0x70, 3), (0x24, 1), (0x20, 1), (0x70, 11)"
ACTS = {
    **{f"sysrq {key}": f"echo {key} >/proc/sysrq-trigger; sleep 2" for key in "obcfiu"},
    "power off": reboot("0x4321fedc"),
    "reboot": reboot("0x1234567"),
    "halt": reboot("0xcdef0123"),
    "hang": "echo 0 >/proc/sys/kernel/panic; echo c >/proc/sysrq-trigger",
    "suspend": "for state in mem freeze disk; do echo $state >/sys/power/state; done",
    "offline a CPU": "for n in 0 1; do echo $n | tee /sys/devices/system/cpu/cpu*/online; done",
    **{f"unbind {name}": unbind(name) for name in ("virtio_net", "virtio_blk", "virtio_balloon")},
    **{f"reset {name}": unbind(name, again=True) for name in ("virtio_net", "virtio_balloon")},
    "unbind the transport": unbind("virtio-mmio", "platform"),
    "reset by a port": outb((0x64, 0xFE), (0xCF9, 6), (0x92, 1)),
    "write other ports": outb((0xF4, 1), (0x501, 1), (0x505, 1), (0x604, 0), (0x605, 0x20)),
    "flood the ports": "dd if=/dev/urandom of=/dev/port bs=4096 count=1",
    "overwrite the disk": "dd if=/dev/urandom of=/dev/vda bs=1M count=4 oflag=direct; ls -R /usr",
    "discard the disk": "fstrim /",
    "write the read-only disk": "blockdev --setrw /dev/vdb; dd if=/dev/zero of=/dev/vdb count=9",
    "freeze the disk": "fsfreeze -f /; touch /file",
    "stop envd": "perl -e 'syscall(101, 16, 1, 0, 0); sleep 900'",
    "queues outside memory": poke(
        f"{SET_UP}, *[(at, n if at == 0x30 else to) for n in (0, 1, 2) for at, to in ((0x30, 0),"
        " (0x38, 8), (0x80, 0xfff0f000), (0x90, 0xfff0e000), (0xa0, 0xfff0d000), (0x44, 1))],"
        " (0x70, 15), (0x50, 0), (0x50, 1), (0x50, 2))]"
    ),
    "random registers": poke(
        "[put(4 * random.randrange(68), random.choice((0, 1, 2, 15, random.getrandbits(32))))"
        " for _ in range(3000)]"
    ),
}


def test_nothing_that_root_does_is_the_platforms_fault(server):
    parent = server.create(timeout=9000, request_timeout=900)
    warm_up = sdk.run(parent, f"perl -e 1; {script('import mmap, random')}", timeout=900)
    seconds = max(3, 3 * (warm_up.seconds - warm_up.stalled_seconds))
    blamed = {}
    for name, command in ACTS.items():
        if not re.search(os.environ.get("AENV_TEST_ACTS", ""), name):
            continue
        (victim,) = fork(parent)
        try:
            # The acts that end in a reboot prove by it that they have reached the registers.
            must_end = "/dev/mem" in command
            result = sdk.run(victim, command, user="root", timeout=seconds * (1 + 3 * must_end))
            if must_end and not sdk.ending(victim):
                blamed[name] = server.request("GET", f"/sandboxes/{victim.sandbox_id}/logs").text
            # It may have left its devices in a state that cannot be saved or restored.
            if not sdk.ending(victim):
                server.hibernate(victim)
            after = sdk.run(victim, "true", timeout=seconds / 3)
        except Exception as error:
            if sdk.fault(victim, error) != "workload":
                blamed[name] = error
            print(f"{name}: {error!r}")
        else:
            print(
                f"{name}: {result.exit_code} {result.error} {result.stderr[-80:]!r}; {after.error}"
            )
        victim.kill()
    assert not blamed, str(blamed)
