"""Turns the request that creates a container into its record, and into what its guest needs.

Each option that is set is honoured, or refused with a way round it, or answered with a warning.
"""

import ipaddress
import math
import posixpath
import re
from collections.abc import Iterator

from agentenv.cli.docker.http import DockerError, field, refused
from agentenv.client import Json

_COPY = "copy files with `docker cp`, COPY them into the image, or use a named volume"
_NETWORK = "put the containers on one network, where they reach each other by name"
_OWN_KERNEL = "each container has a kernel of its own, so run both programs in one"
_REFUSED = {
    "DeviceRequests": ("GPUs", "serve the model outside, and reach it over the network"),
    "Devices": ("the host's devices", "with --privileged a container has its VM's own"),
    "VolumesFrom": ("--volumes-from", "give both containers the same named volume"),
    "Links": ("--link", _NETWORK),
    "GroupAdd": ("--group-add", "add the user to the group in the image, or use --user USER:GROUP"),
    "PidMode": ("--pid", _OWN_KERNEL),
    "UTSMode": ("--uts", "use --hostname"),
}
# These decide how a host is shared, or hide it. They change nothing that a program computes.
_WITHOUT_EFFECT = {
    *("BlkioWeight", "BlkioWeightDevice", "CgroupParent", "CgroupnsMode", "CpuShares"),
    *("CpusetMems", "IpcMode", "Isolation", "MaskedPaths", "MemoryReservation"),
    *("MemorySwappiness", "OomScoreAdj", "ReadonlyPaths", "Runtime", "UsernsMode"),
}
_HONOURED = {
    *("AutoRemove", "Binds", "CapAdd", "CapDrop", "ConsoleSize", "ContainerIDFile", "CpuCount"),
    *(
        "CpuPeriod",
        "CpuQuota",
        "CpusetCpus",
        "Dns",
        "DnsOptions",
        "DnsSearch",
        "ExtraHosts",
        "Init",
    ),
    *("LogConfig", "Memory", "MemorySwap", "Mounts", "NanoCpus", "NetworkMode", "PidsLimit"),
    *("PortBindings", "Privileged", "PublishAllPorts", "ReadonlyRootfs", "RestartPolicy"),
    *("SecurityOpt", "ShmSize", "StorageOpt", "Sysctls", "Tmpfs", "Ulimits", "Annotations"),
}
# In the order of their numbers.
_CAPABILITIES = (
    *("CHOWN", "DAC_OVERRIDE", "DAC_READ_SEARCH", "FOWNER", "FSETID", "KILL", "SETGID", "SETUID"),
    *("SETPCAP", "LINUX_IMMUTABLE", "NET_BIND_SERVICE", "NET_BROADCAST", "NET_ADMIN", "NET_RAW"),
    *("IPC_LOCK", "IPC_OWNER", "SYS_MODULE", "SYS_RAWIO", "SYS_CHROOT", "SYS_PTRACE", "SYS_PACCT"),
    *("SYS_ADMIN", "SYS_BOOT", "SYS_NICE", "SYS_RESOURCE", "SYS_TIME", "SYS_TTY_CONFIG", "MKNOD"),
    *("LEASE", "AUDIT_WRITE", "AUDIT_CONTROL", "SETFCAP", "MAC_OVERRIDE", "MAC_ADMIN", "SYSLOG"),
    *("WAKE_ALARM", "BLOCK_SUSPEND", "AUDIT_READ", "PERFMON", "BPF", "CHECKPOINT_RESTORE"),
)
_USUAL_CAPABILITIES = {
    *("CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "KILL", "SETGID", "SETUID", "SETPCAP"),
    *("NET_BIND_SERVICE", "NET_RAW", "SYS_CHROOT", "MKNOD", "AUDIT_WRITE", "SETFCAP"),
}
_LIMITS = (
    *("cpu", "fsize", "data", "stack", "core", "rss", "nproc", "nofile", "memlock", "as", "locks"),
    *("sigpending", "msgqueue", "nice", "rtprio", "rttime"),
)
_SIGNALS = (
    *("HUP", "INT", "QUIT", "ILL", "TRAP", "ABRT", "BUS", "FPE", "KILL", "USR1", "SEGV", "USR2"),
    *("PIPE", "ALRM", "TERM", "STKFLT", "CHLD", "CONT", "STOP", "TSTP", "TTIN", "TTOU", "URG"),
    *("XCPU", "XFSZ", "VTALRM", "PROF", "WINCH", "IO", "PWR", "SYS", "", "", "RTMIN"),
    *(f"RTMIN+{number}" for number in range(1, 16)),
)
_READ_ONLY, _NO_SUID, _NO_DEV, _NO_EXEC, _REMOUNT, _BIND, _MOVE = 1, 2, 4, 8, 32, 4096, 8192
# Each word of a tmpfs's options that is a flag, and the word that clears it.
_MOUNT_FLAGS = {
    _READ_ONLY: "ro rw",
    _NO_SUID: "nosuid suid",
    _NO_DEV: "nodev dev",
    _NO_EXEC: "noexec exec",
}
_MIN_MEMORY_MIB = 128
_MAX_OPEN_FILES = 1 << 20
_GATEWAY = "10.254.1.1"
# Every guest has this address.
OWN_ADDRESS = "10.254.1.2"


def signal_number(name: str) -> int:
    """Return the guest's number for a signal, which this host may number otherwise."""
    short = name.upper().removeprefix("SIG")
    if short and short in _SIGNALS:
        return 1 + _SIGNALS.index(short)
    if re.fullmatch("[0-9]{1,2}", name) and 0 < int(name) <= 64:
        return int(name)
    raise DockerError(400, f"invalid signal: {name}")


def _is_set(value: Json) -> bool:
    if isinstance(value, dict):
        return any(map(_is_set, value.values()))
    return bool(value) and value != -1


def detach_keys(text: str) -> bytes:
    """Return the keys with which a user leaves a terminal, from a list such as ctrl-p,ctrl-q."""
    keys = [
        re.fullmatch(r"ctrl-([a-z@\[\\\]^_])|([ -~])", key)
        for key in (text or "ctrl-p,ctrl-q").split(",")
    ]
    if not all(keys):
        raise DockerError(400, f"Invalid detach keys ({text}) provided")
    return bytes(ord(key[1]) & 31 if key[1] else ord(key[2]) for key in keys if key)


def words(document: Json, name: str) -> list[str]:
    """Return a command, which a client may also give as one word."""
    given = document.get(name)
    return [given] if isinstance(given, str) else field(document, name, list, str)


def command_line(config: Json) -> tuple[str, ...]:
    """Return the program and the arguments of a container's main process."""
    return tuple((config["Entrypoint"] or []) + (config["Cmd"] or []))


def variables(entries: list[str]) -> dict[str, str]:
    """Return a list of NAME=VALUE by name. A bare NAME is one that the client has no value for."""
    if any(not entry or entry.startswith("=") or "\0" in entry for entry in entries):
        raise DockerError(400, "invalid environment variable: write NAME=VALUE")
    return dict(entry.split("=", 1) for entry in entries if "=" in entry)


def merged_config(given: Json, image: Json) -> Json:
    """Return a container's "Config": what its client gives, over what its image has."""
    config = {name: field(given, name, str) for name in ("Image", "Hostname", "Domainname")}
    merged: Json = config | {
        name: field(given, name, bool)
        for name in ("AttachStdin", "AttachStdout", "AttachStderr", "Tty", "OpenStdin", "StdinOnce")
    }
    for name in ("User", "WorkingDir", "StopSignal"):
        merged[name] = field(given, name, str) or image.get(name) or ""
    merged["Labels"] = {name: text or "" for name, text in (image.get("Labels") or {}).items()}
    merged["Labels"] |= field(given, "Labels", dict, str)
    for name in ("ExposedPorts", "Volumes"):
        merged[name] = (image.get(name) or {}) | field(given, name, dict) or None
    own, inherited = field(given, "Env", list, str), variables(image["Env"])
    for name in inherited.keys() & set(own):
        raise refused(f"unsetting the image's variable {name}", f"give it a value, as in {name}=")
    # The container's own variables come first, as they do in Docker.
    environment = variables(own) | inherited | variables(own)
    merged["Env"] = [f"{name}={value}" for name, value in environment.items()]
    merged["Env"] += [name for name in own if "=" not in name]
    entrypoint, command = words(given, "Entrypoint"), words(given, "Cmd")
    merged["Cmd"] = command or (None if entrypoint else image.get("Cmd"))
    is_given = given.get("Entrypoint") is not None
    merged["Entrypoint"] = (
        ([] if entrypoint == [""] else entrypoint) if is_given else image.get("Entrypoint")
    )
    check = field(given, "Healthcheck", dict)
    check = (image.get("Healthcheck") or {}) | {key: value for key, value in check.items() if value}
    if check:
        field(check, "Test", list, str)
        for name in ("Interval", "Timeout", "StartPeriod", "StartInterval", "Retries"):
            field(check, name, int)
        merged["Healthcheck"] = check
    if given.get("StopTimeout") is not None:
        merged["StopTimeout"] = field(given, "StopTimeout", int)
    if merged["StopSignal"]:
        signal_number(merged["StopSignal"])
    if merged["WorkingDir"] and not merged["WorkingDir"].startswith("/"):
        problem = "is invalid, it needs to be an absolute path"
        raise DockerError(400, f"the working directory '{merged['WorkingDir']}' {problem}")
    if field(given, "MacAddress", str):
        raise refused("--mac-address", "leave it out")
    return merged


def check_host_config(host: Json) -> list[str]:
    """Refuse what cannot be honoured, and return a warning for each option that has no effect."""
    warnings = []
    for name in (name for name, value in host.items() if _is_set(value)):
        if name in _REFUSED:
            raise refused(*_REFUSED[name])
        if name == "IpcMode" and str(host[name]).startswith("container:"):
            raise refused("--ipc container:NAME", _OWN_KERNEL)
        if name in _WITHOUT_EFFECT:
            warnings.append(f"{name} has no effect, since the container has a VM of its own")
        elif name not in _HONOURED:
            raise refused(f"HostConfig.{name}", "leave it out")
    mode = field(host, "NetworkMode", str)
    if mode == "host":
        raise refused("--network host", "publish the container's ports with -p")
    if mode.startswith("container:"):
        raise refused("sharing another container's network", _NETWORK)
    logging = field(host, "LogConfig", dict)
    if logging.get("Config") or logging.get("Type") not in (None, "", "json-file", "local"):
        warnings.append("LogConfig has no effect: `docker logs` has the last GiB of the output")
    if field(host, "MemorySwap", int) > field(host, "Memory", int) > 0:
        warnings.append("MemorySwap has no effect, since the VM has no swap")
    for option in field(host, "SecurityOpt", list, str):
        if not re.fullmatch("no-new-privileges.*|.*[=:](unconfined|disable)", option):
            warnings.append(f"SecurityOpt {option[:40]} has no effect: the VM is the boundary")
    policy = field(host, "RestartPolicy", dict)
    field(policy, "MaximumRetryCount", int)
    name = field(policy, "Name", str) or "no"
    if name not in ("no", "always", "unless-stopped", "on-failure"):
        raise DockerError(400, f"invalid restart policy: unknown policy '{name}'")
    if name != "no" and field(host, "AutoRemove", bool):
        raise DockerError(400, "can't create 'AutoRemove' container with restart policy")
    return warnings


def size(host: Json, cpus: int | None, memory_mib: int) -> Json:
    """Return the size of a container's VM, as a create takes it."""
    counts = [field(host, "NanoCpus", int) / 10**9, field(host, "CpuCount", int)]
    counts.append(field(host, "CpuQuota", int) / (field(host, "CpuPeriod", int) or 100_000))
    spans = re.findall("([0-9]{1,4})(?:-([0-9]{1,4}))?", field(host, "CpusetCpus", str))
    counts.append(sum(int(last or first) - int(first) + 1 for first, last in spans))
    memory = field(host, "Memory", int)
    storage = field(host, "StorageOpt", dict, str)
    disk = re.fullmatch(r"([0-9]{1,9})\s*([mgt])i?b?", storage.get("size", "").lower())
    if storage and (not disk or len(storage) > 1):
        raise refused("these storage options", "give only a size, as in size=20G")
    return {
        "cpuCount": min((math.ceil(count) for count in counts if count > 0), default=cpus),
        "memoryMB": max(_MIN_MEMORY_MIB, math.ceil(memory / 2**20)) if memory > 0 else memory_mib,
        "diskSizeMB": max(1024, int(disk[1]) << 10 * "mgt".index(disk[2])) if disk else None,
    }


def _destination(path: str) -> str:
    if not path.startswith("/") or not posixpath.normpath(path).strip("/"):
        raise DockerError(400, f"invalid mount path: '{path}' must be absolute, and not '/'")
    return posixpath.normpath(path)


def _volume(name: str, path: str, *, is_writable: bool, is_filled: bool) -> Json:
    place = {"Type": "volume", "Name": name, "Source": "", "Destination": _destination(path)}
    mode = "" if is_filled else "nocopy"
    return place | {"Driver": "local", "Mode": mode, "RW": is_writable, "Propagation": ""}


def _tmpfs(path: str, options: str) -> Json:
    place = {"Type": "tmpfs", "Source": "", "Destination": _destination(path)}
    return place | {"Mode": options, "RW": "ro" not in options.split(","), "Propagation": ""}


def _given_mounts(host: Json) -> Iterator[Json]:
    for bind in field(host, "Binds", list, str):
        source, target, options = (*bind.split(":"), "")[:3] if ":" in bind else ("", bind, "")
        if source.startswith(("/", ".", "~")):
            raise refused(f"the bind mount of {source}, since the VM is on another host", _COPY)
        modes = options.split(",")
        yield _volume(
            source, target, is_writable="ro" not in modes, is_filled="nocopy" not in modes
        )
    for path, options in field(host, "Tmpfs", dict, str).items():
        yield _tmpfs(path, options)
    for mount in field(host, "Mounts", list, dict):
        kind, source, target = (field(mount, name, str) for name in ("Type", "Source", "Target"))
        is_writable = not field(mount, "ReadOnly", bool)
        more = field(mount, "VolumeOptions", dict) | field(mount, "TmpfsOptions", dict)
        if kind == "tmpfs":
            options = [f"size={more['SizeBytes']}"] if field(more, "SizeBytes", int) else []
            options += [f"mode={more['Mode']:o}"] if field(more, "Mode", int) else []
            yield _tmpfs(target, ",".join([*options, "rw" if is_writable else "ro"]))
        elif kind != "volume":
            raise refused(f"the {kind} mount of {source}, since the VM is on another host", _COPY)
        elif more.get("Subpath") or field(more, "DriverConfig", dict).get("Options"):
            raise refused("a volume's subpath or driver options", "mount a whole, plain volume")
        else:
            is_filled = not field(more, "NoCopy", bool)
            yield _volume(source, target, is_writable=is_writable, is_filled=is_filled)


def mounts(config: Json, host: Json) -> list[Json]:
    """Return a container's "Mounts", parents first. A volume without a name is on its own disk."""
    found: dict[str, Json] = {}
    for mount in _given_mounts(host):
        if found.setdefault(mount["Destination"], mount) is not mount:
            raise DockerError(400, f"Duplicate mount point: {mount['Destination']}")
    for path in config["Volumes"] or ():
        volume = _volume("", posixpath.join("/", path), is_writable=True, is_filled=True)
        found.setdefault(volume["Destination"], volume)
    return [found[path] for path in sorted(found)]


def staging_path(mount_number: int) -> str:
    """Return where the server mounts a volume, so that the image's files can be copied into it."""
    return f"/dev/.volumes/{mount_number}"


def published_ports(config: Json, host: Json) -> tuple[Json, list[str]]:
    """Return the addresses to listen on, by the container's port, and warnings about them."""
    wanted: Json = {port: [{}] for port in config["ExposedPorts"] or () if port.endswith("/tcp")}
    wanted = wanted if field(host, "PublishAllPorts", bool) else {}
    bindings, warnings = field(host, "PortBindings", dict), []
    wanted |= {port: field(bindings, port, list, dict) for port in bindings if bindings[port]}
    ports: Json = {}
    for port, places in wanted.items():
        number, _, protocol = port.partition("/")
        if protocol not in ("", "tcp"):
            raise refused(f"publishing {port}", f"only TCP is carried; {_NETWORK}")
        for place in places:
            address, own = field(place, "HostIp", str), field(place, "HostPort", str)
            span = own.partition("-")[::2]
            if not all(
                re.fullmatch("[0-9]{0,5}", each) and int(each or 0) < 65536 for each in span
            ):
                raise DockerError(400, f'invalid port specification: "{own}"')
            if not re.fullmatch("[0-9]{1,5}", number):
                raise DockerError(400, f'invalid port specification: "{port}"')
            if address in ("0.0.0.0", "::"):
                warnings.append(f"port {port} is published only on 127.0.0.1")
            elif address and not re.fullmatch(r"127(\.[0-9]{1,3}){3}|::1", address):
                raise refused(f"publishing on {address}", "ports are published on loopback")
            address = "127.0.0.1" if address in ("", "0.0.0.0", "::") else address
            ports.setdefault(f"{number}/tcp", []).append({"HostIp": address, "HostPort": own})
    return ports, warnings


def _name_files(config: Json, host: Json) -> dict[str, str]:
    name, domain = config["Hostname"], config["Domainname"]
    hosts = ["127.0.0.1\tlocalhost", "::1\tlocalhost ip6-localhost ip6-loopback"]
    for entry in field(host, "ExtraHosts", list, str):
        other, address = (*re.split("[=:]", entry, maxsplit=1), "")[:2]
        if address == "host-gateway":
            way = "have the operator list the host in network.egress.allowed_private, and name it"
            raise refused("host-gateway, since a guest cannot reach the client's machine", way)
        try:
            hosts.append(f"{ipaddress.ip_address(address.strip('[]'))}\t{other}")
        except ValueError:
            raise DockerError(400, f'invalid IP address in add-host: "{address}"') from None
    hosts.append(f"{OWN_ADDRESS}\t{f'{name}.{domain} ' if domain else ''}{name}")
    files = {"/proc/sys/kernel/hostname": name, "/etc/hostname": f"{name}\n"}
    files["/etc/hosts"] = "\n".join([*hosts, ""])
    if domain:
        files["/proc/sys/kernel/domainname"] = domain
    servers, search, options = (
        field(host, key, list, str) for key in ("Dns", "DnsSearch", "DnsOptions")
    )
    if servers or search or options:
        lines = [f"nameserver {server}" for server in servers or [_GATEWAY]]
        lines += [f"search {' '.join(search)}"] if search else []
        lines += [f"options {' '.join(options)}"] if options else []
        files["/etc/resolv.conf"] = "\n".join([*lines, ""])
    return files


def _dropped_capabilities(host: Json) -> int:
    added, dropped = (
        {name.upper().removeprefix("CAP_") for name in field(host, key, list, str)}
        for key in ("CapAdd", "CapDrop")
    )
    for name in (added | dropped) - {*_CAPABILITIES, "ALL"}:
        raise DockerError(400, f'invalid capability: unknown capability: "CAP_{name}"')
    if field(host, "Privileged", bool):
        return 0
    if "ALL" in added:
        kept = set(_CAPABILITIES) - dropped
    else:
        kept = added if "ALL" in dropped else (_USUAL_CAPABILITIES - dropped) | added
    return sum(1 << bit for bit, name in enumerate(_CAPABILITIES) if name not in kept)


def _limits(host: Json) -> Iterator[Json]:
    for limit in field(host, "Ulimits", list, dict):
        name = field(limit, "Name", str)
        if name not in _LIMITS:
            raise DockerError(400, f"invalid ulimit type: {name}")
        values = {key.lower(): field(limit, key, int) for key in ("Soft", "Hard")}
        if name == "nofile":
            most = _MAX_OPEN_FILES
            values = {key: most if n < 0 else min(n, most) for key, n in values.items()}
        yield {"resource": _LIMITS.index(name), **values}


def _mount_calls(container: Json) -> Iterator[Json]:
    def remount(target: str, flags: int) -> Json:
        return {"target": target, "flags": _BIND | _REMOUNT | flags}

    host = container["HostConfig"]
    if shared_memory := field(host, "ShmSize", int):
        flags = _REMOUNT | _NO_SUID | _NO_DEV
        yield {"target": "/dev/shm", "flags": flags, "options": f"size={shared_memory}"}
    is_read_only = field(host, "ReadonlyRootfs", bool)
    for number, mount in enumerate(container["Mounts"]):
        target = mount["Destination"]
        if mount["Type"] == "tmpfs":
            flags, options = _NO_SUID | _NO_DEV | _NO_EXEC, mount["Mode"].split(",")
            for flag, pair in _MOUNT_FLAGS.items():
                sets, clears = pair.split()
                if sets in options:
                    flags |= flag
                elif clears in options:
                    flags &= ~flag
                options = [option for option in options if option not in ("", sets, clears)]
            kind = {"source": "tmpfs", "type": "tmpfs", "options": ",".join(options)}
            yield {**kind, "target": target, "flags": flags}
            continue
        if mount["Name"]:
            yield {"source": staging_path(number), "target": target, "flags": _MOVE}
        elif is_read_only or not mount["RW"]:
            yield {"source": target, "target": target, "flags": _BIND}
        if not mount["RW"]:
            yield remount(target, _READ_ONLY)
    if is_read_only:
        yield remount("/", _READ_ONLY)


def setup(container: Json) -> Json:
    """Return the request that makes a new guest what the container's options ask for."""
    config, host = container["Config"], container["HostConfig"]
    files = _name_files(config, host)
    for name, value in field(host, "Sysctls", dict, str).items():
        files[f"/proc/sys/{name.replace('.', '/')}"] = value
    if field(host, "PidsLimit", int) > 0:
        files["/sys/fs/cgroup/commands/pids.max"] = str(host["PidsLimit"])
    options = field(host, "SecurityOpt", list, str)
    own_volumes = [each["Destination"] for each in container["Mounts"] if each.get("Name") == ""]
    return {
        "directories": [config["WorkingDir"] or "/", *own_volumes],
        "files": files,
        "mounts": list(_mount_calls(container)),
        "limits": list(_limits(host)),
        "droppedCapabilities": _dropped_capabilities(host),
        "noNewPrivileges": any(re.fullmatch("no-new-privileges([=:]true)?", o) for o in options),
    }
