"""A sandbox against a container of the same image. Docker runs inside another sandbox.

Each difference that is allowed here has its reason in docs/containers.md.
"""

import pytest
from e2b import Template
from harness.fetch import DEBIAN_TAR
from harness.guest import output
from harness.images import Layout, busybox_layer, entry, run, tar_of
from harness.matrix import DOCKER_TAR

from agentenv import sdk

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]

# Each line that it prints is a fact's name, "=", and its value.
PROBES = r"""
say() { name=$1; shift; echo "$name=$(echo $*)"; }
env | grep -v '^_=' | sed 's/^/env./'
say uid $(id -u); say gid $(id -g); say groups $(id -G | tr ' ' '\n' | sort -un)
say cwd $PWD; say umask $(umask); say nice $(cut -d' ' -f19 /proc/self/stat)
say oom $(cat /proc/self/oom_score_adj)
sed -n 's/^Max \(.\{21\}\) \([^ ]*\)  *\([^ ]*\).*/limit.\1=\2 \3/; s/ *=/=/p' /proc/self/limits
sed -n 's/^\(Sig[BI]..\|Cap[EB]..\|NoNewPrivs\|Seccomp\):./status.\1=/p' /proc/self/status
grep -rs '' /proc/sys/net/ipv4/[ipt]* /proc/sys/net/core /proc/sys/kernel/s[he]m* \
    /proc/sys/kernel/msg* /proc/sys/fs/mqueue | sed 's/^.proc.sys./sysctl./; s/:/=/'
for place in / /proc /sys /dev /dev/pts /dev/shm /dev/mqueue /tmp /run /sys/fs/cgroup; do
    say mount.$place $(awk -v p=$place '$2 == p { split($4, o, ","); m = $3 " " o[1] }
        END { print m }' /proc/mounts)
    say mode.$place $(stat -c %a $place 2>/dev/null)
done
for name in null zero full random urandom tty ptmx fd stdin stdout stderr core; do
    say dev.$name $(stat -Lc '%F %a %t:%T' /dev/$name 2>/dev/null | sed 's/^fifo .*/fifo/')
done
say shm.size $(df -k /dev/shm | awk 'NR == 2 { print $2 }')
say mtab $(readlink /etc/mtab); say localhost $(grep -c localhost /etc/hosts)
say named $(grep -c "$(cat /proc/sys/kernel/hostname)" /etc/hosts /etc/hostname)
say shipped $(cat /run/shipped 2>/dev/null); say tmp $(touch /tmp/t 2>/dev/null; echo $?)
say loopback $(cat /sys/class/net/lo/flags); say stdin $(cat; echo $?)
say pipe $( (yes; echo $? >&3) 3>&2 2>/dev/null | head -1)
"""
ENDINGS = [["nosuch"], ["/etc"], ["sh", "-c", "kill -9 $$"], ["sh", "-c", "kill -SEGV $$"]]
DIFFERENCES = {
    *("env.E2B_SANDBOX", "env.E2B_SANDBOX_ID", "env.E2B_TEMPLATE_ID", "env.USER", "env.LOGNAME"),
    *("env.HOSTNAME", "status.CapBnd", "status.CapEff", "status.Seccomp"),
    *("mount./", "mount./dev", "mount./run", "mount./sys", "mount./sys/fs/cgroup"),
    *("mode./sys/fs/cgroup", "dev.core", "shm.size", "limit.open files", "limit.core file size"),
    # The sign of the second only tells a namespace that it shares its table.
    *("sysctl.net/ipv4/ip_forward", "sysctl.net/ipv4/tcp_ehash_entries", "exit.nosuch"),
}
# Each has this value in a container only where its image lacks something that a sandbox adds.
LACKS = {"env.HOME": "/", "mode./run": "", "mode./tmp": "", "tmp": "1"}

ACCOUNTS = tar_of(
    entry("etc/passwd", b"root:x:0:0::/root:/bin/sh\napp:x:7:8::/srv:/bin/sh\n"),
    entry("etc/group", b"root:x:0:\napp:x:8:\naudio:x:29:app\nvideo:x:44:root,app\n"),
    entry("run/shipped", b"yes"),
)
IMAGES = {
    "bare": ([busybox_layer], []),
    "named": ([busybox_layer, lambda: ACCOUNTS], ["user=app", "workingdir=/new", "env=A=b c"]),
    "grouped": ([busybox_layer, lambda: ACCOUNTS], ["user=app:video", "env=PATH=/bin"]),
    "numbered": ([busybox_layer], ["user=1234", "workingdir=/bin"]),
    "debian": ([lambda: DEBIAN_TAR], ["workingdir=/srv", "env=HOME=/opt"]),
}


def facts(text):
    return dict(line.partition("=")[::2] for line in text.splitlines())


def test_a_sandbox_differs_from_a_container_only_as_the_manual_says(server, registry, tmp_path):
    image = registry.push(Layout(tmp_path / "docker").add(DOCKER_TAR), "docker:1")
    template = Template().from_image(image).set_user("root").set_envs({"AENV_INIT": "systemd"})
    server.build(template.set_ready_cmd("docker info"), "docker")
    host = server.create("docker", timeout=3600)

    differences = {}
    for name, (layers, settings) in IMAGES.items():
        layout = Layout(tmp_path / name)
        for layer in layers:
            layout.add(layer())
        layout.configure("--author=test", *(f"--config.{each}" for each in settings))
        saved = tmp_path / f"{name}.saved"
        run("skopeo", "copy", "-q", f"oci:{layout.image}", f"docker-archive:{saved}:{name}")
        host.files.write("/image.tar", saved.read_bytes(), request_timeout=900)
        start = f"docker load -i /image.tar; docker run -d --name {name} {name} sleep 9000"
        output(host, start, timeout=900)
        sandbox = server.create(registry.push(layout, f"{name}:1"))

        def observe(where, prefix):
            found = facts(sdk.run(where, [*prefix, "sh", "-c", PROBES], timeout=900).stdout)
            for command in ENDINGS:
                found[f"exit.{command[-1]}"] = sdk.run(where, prefix + command).exit_code
            return found

        container, ours = observe(host, ["docker", "exec", name]), observe(sandbox, [])
        assert len(container) > 100
        for key in container.keys() | ours.keys():
            is_hidden = key.startswith("sysctl.") and key not in container
            is_added = key in LACKS and container[key] == LACKS[key]
            if container.get(key) != ours.get(key) and not is_hidden and not is_added:
                differences.setdefault(key, {})[name] = container.get(key), ours.get(key)
        sandbox.kill()
    assert {key: differences[key] for key in differences.keys() - DIFFERENCES} == {}
