"""A guest's operating system: a file tree and a tiny shell. All its state is plain data.

The state is pickled into the first pages of guest memory at each checkpoint. A file's content has
pages of its own: in memory until a flush, and then on the disk. So a boot finds only flushed files,
and nothing under /dev.

The shell has `;`, `&&`, `||`, `>`, `>>`, `>&2`, `$NAME` (in any quotes), and the commands true,
false, echo, cat, exit, sleep, sync, pwd, whoami, mkdir, touch and rm. Any other exits with 127.
`echo c >/proc/sysrq-trigger` panics, and `echo b` shuts down.
"""

import errno
import os
import pickle
import posixpath
import re
import shlex
import signal
import stat
import time
from dataclasses import dataclass, field

from agentenv.runtime.guest.protocol import Cause, Frame
from agentenv.runtime.vmm.interface import StopReason
from fakes.blockd import PAGE

HOMES = {"root": "/root", "user": "/home/user"}

_MAGIC = b"fake guest"
# Of memory and of the disk. Files' contents come after it.
_STATE_SIZE = 8 << 20
_DIRECTORIES = ("/", "/bin", "/dev", "/dev/shm", "/etc", "/home", "/proc", "/root", "/tmp")
_SEPARATORS = (";", "&&", "||")


class Halt(Exception):
    """The guest ends itself, for the `StopReason` in its argument."""


def store(device, value):
    """Pickle a value into the first pages of a device, and return the pickle."""
    data = pickle.dumps(value)
    assert len(data) < _STATE_SIZE - PAGE, "the fake guest's state has outgrown its place"
    device.write(0, _MAGIC + len(data).to_bytes(8) + data)
    return data


def retrieve(device):
    """Return the pickle that `store` has written, or nothing."""
    head = device.read(0, len(_MAGIC) + 8)
    return device.read(len(head), int.from_bytes(head[-8:])) if head.startswith(_MAGIC) else b""


@dataclass
class Inode:
    """A file or a directory."""

    mode: int
    owner: str
    offset: int = 0
    size: int = 0
    is_on_disk: bool = False
    metadata: dict = field(default_factory=dict)
    modified_ns: int = field(default_factory=time.time_ns)


@dataclass
class Command:
    """A running or finished command, with all its output."""

    pid: int
    tag: str
    label: str
    user: str
    directory: str
    variables: dict
    has_terminal: bool
    # Input that it has not read.
    input: bytes
    is_input_open: bool
    # In the guest's uptime, as is `wakes_at`.
    deadline: float | None
    # What is left to run: pairs of the separator before a simple command, and its words.
    steps: list
    wakes_at: float | None = None
    status: int = 0
    has_ended: bool = False
    # Pairs of a kind and its content, and how many of them a client has.
    frames: list = field(default_factory=list)
    received: int = 0

    def end(self, wait_status, causes=0):
        self.has_ended = True
        self.frames.append((int(Frame.END), (wait_status, int(causes), 0)))

    def print(self, kind, data):
        for start in range(0, len(data), 1 << 16):
            shown = Frame.TERMINAL if self.has_terminal else kind
            self.frames.append((int(shown), data[start : start + (1 << 16)]))


def parse(arguments):
    """Return the steps of a command line."""
    if posixpath.basename(arguments[0]) not in ("sh", "bash"):
        return [(";", [posixpath.basename(arguments[0]), *arguments[1:]])]
    if "-c" not in arguments:
        return [(";", ["cat"])]
    lexer = shlex.shlex(arguments[arguments.index("-c") + 1], posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    steps = [(";", [])]
    try:
        for word in lexer:
            if word in _SEPARATORS:
                steps.append((word, []))
            else:
                steps[-1][1].append(word)
    except ValueError:
        return [(";", ["exit", "2"])]
    return [step for step in steps if step[1]]


class Guest:
    """A booted guest. A read of its devices may raise `Absent`, and the call is then repeated."""

    # What the server has last told it. It is only recorded.
    disk_room = None

    def __init__(self, memory, disk, size, state=None):
        self._memory, self._disk, self.size = memory, disk, size
        self.files, self.commands, self.mounts, self.uptime = state or (self._boot(), {}, {}, 0.0)

    def _boot(self):
        if saved := retrieve(self._disk):
            return pickle.loads(saved)
        files = {path: Inode(stat.S_IFDIR | 0o755, "root") for path in _DIRECTORIES}
        files["/bin/bash"] = Inode(stat.S_IFREG | 0o755, "root")
        return files | {HOMES["user"]: Inode(stat.S_IFDIR | 0o755, "user")}

    def save(self):
        """Write the state to memory, and return its pickle."""
        return store(self._memory, (self.files, self.commands, self.mounts, self.uptime))

    def flush(self):
        kept = {
            path: inode
            for path, inode in self.files.items()
            if not path.startswith("/dev/") or path in _DIRECTORIES
        }
        dirty = [path for path, inode in kept.items() if inode.size and not inode.is_on_disk]
        for path, content in [(path, self.read(path)) for path in dirty]:
            self._disk.write(kept[path].offset, content)
            kept[path].is_on_disk = True
        if pickle.loads(retrieve(self._disk) or pickle.dumps(None)) != kept:
            store(self._disk, kept)

    def find(self, path):
        if path not in self.files:
            raise OSError(errno.ENOENT, f"path '{path}' does not exist")
        return self.files[path]

    def is_directory(self, path):
        return path in self.files and stat.S_ISDIR(self.files[path].mode)

    def below(self, path):
        """Return the paths in a directory at any depth, each directory before its content."""
        prefix = path.rstrip("/") + "/"
        found = [other for other in self.files if other.startswith(prefix) and other != path]
        return sorted(found, key=lambda other: other.split("/"))

    def make_directories(self, path, user):
        if path not in self.files:
            self.make_directories(posixpath.dirname(path), user)
            self.files[path] = Inode(stat.S_IFDIR | 0o755, user)
        elif not self.is_directory(path):
            raise OSError(errno.ENOTDIR, f"'{path}': {os.strerror(errno.ENOTDIR)}")

    def _refuse_directory(self, path):
        if self.is_directory(path):
            raise OSError(errno.EINVAL, f"path '{path}' is a directory")

    def read(self, path):
        self._refuse_directory(path)
        inode = self.find(path)
        return (self._disk if inode.is_on_disk else self._memory).read(inode.offset, inode.size)

    def write(self, path, content, user="user", metadata=()):
        if path == "/proc/sysrq-trigger":
            is_panic = content.startswith(b"c")
            raise Halt(StopReason.GUEST_PANICKED if is_panic else StopReason.GUEST_SHUT_DOWN)
        self._refuse_directory(path)
        self.make_directories(posixpath.dirname(path), user)
        offset = self._allocate(path, len(content))
        self._memory.write(offset, content)
        self.files[path] = Inode(
            stat.S_IFREG | 0o644, user, offset, len(content), metadata=dict(metadata)
        )

    def _allocate(self, path, size):
        offset = _STATE_SIZE
        for start, length in sorted((inode.offset, inode.size) for inode in self.files.values()):
            if length and start >= offset + size:
                break
            if length:
                offset = start + length + -length % PAGE
        if offset + size > self.size.memory_bytes:
            raise OSError(errno.ENOSPC, f"'{path}': {os.strerror(errno.ENOSPC)}")
        return offset

    def remove(self, path):
        if path == "/":
            raise OSError(errno.EINVAL, "refusing to remove '/'")
        for gone in (*self.below(path), path):
            self.files.pop(gone, None)

    def move(self, source, destination, user):
        self.find(source)
        code = None
        if destination.startswith(f"{source}/"):
            code = errno.EINVAL
        elif destination in self.files and destination != source:
            if self.is_directory(source) != self.is_directory(destination):
                code = errno.ENOTDIR if self.is_directory(source) else errno.EISDIR
            elif self.below(destination):
                code = errno.ENOTEMPTY
        if code:
            raise OSError(code, f"cannot move '{source}' to '{destination}': {os.strerror(code)}")
        self.make_directories(posixpath.dirname(destination), user)
        for path in (source, *self.below(source)):
            self.files[destination + path.removeprefix(source)] = self.files.pop(path)

    @property
    def running(self):
        """The commands that have not ended, oldest first."""
        return [command for command in self.commands.values() if not command.has_ended]

    @property
    def next_timer(self):
        """The seconds until a command wakes or times out, or None."""
        times = [at for one in self.running for at in (one.wakes_at, one.deadline) if at]
        return max(0, min(times) - self.uptime) if times else None

    def run_commands(self):
        """Run each command until it ends or has to wait."""
        for command in self.running:
            if command.deadline and command.deadline <= self.uptime:
                command.end(signal.SIGKILL, Cause.TIMEOUT)
                continue
            while command.steps and self._step(command, *command.steps[0]):
                del command.steps[:1]
            if not command.steps:
                command.end(command.status << 8)

    def _step(self, command, separator, words):
        """Run a simple command, and tell whether it is over."""
        if separator == ("&&" if command.status else "||"):
            return True

        def expand(word):
            return re.sub(r"\$\{?(\w+)\}?", lambda name: command.variables.get(name[1], ""), word)

        words, redirection = list(map(expand, words)), None
        if len(words) > 1 and words[-2] in (">", ">>", ">&"):
            *words, redirection, target = words
        try:
            result = self._call(command, *words or ["true"])
            if result is None:
                return False
            status, output = result
            if redirection in (None, ">&"):
                command.print(Frame.STDERR if redirection else Frame.STDOUT, output)
            elif target != "/dev/null":
                path = resolve(command.directory, target)
                before = self.read(path) if redirection == ">>" and path in self.files else b""
                self.write(path, before + output, command.user)
        except OSError as error:
            command.print(Frame.STDERR, f"{error.strerror}\n".encode())
            status = 1
        command.status = status
        return True

    def _call(self, command, name, *arguments):
        """Return a status and an output, or None if the command has to wait."""
        paths = [resolve(command.directory, word) for word in arguments if word[:1] != "-"]
        match name:
            case "true" | ":" | "false":
                return int(name == "false"), b""
            case "echo":
                return 0, f"{' '.join(arguments)}\n".encode()
            case "pwd" | "whoami":
                return 0, f"{command.directory if name == 'pwd' else command.user}\n".encode()
            case "cat" if paths:
                return 0, b"".join(map(self.read, paths))
            case "cat":
                command.print(Frame.STDOUT, command.input)
                command.input = b""
                return None if command.is_input_open else (0, b"")
            case "exit":
                del command.steps[1:]
                return int(arguments[0]) if arguments else command.status, b""
            case "sleep":
                command.wakes_at = command.wakes_at or self.uptime + min(float(arguments[0]), 1e6)
                if command.wakes_at > self.uptime:
                    return None
                command.wakes_at = None
            case "sync":
                self.flush()
            case "mkdir":
                for path in paths:
                    self.make_directories(path, command.user)
            case "touch":
                for path in set(paths) - self.files.keys():
                    self.write(path, b"", command.user)
            case "rm":
                for path in paths:
                    self.remove(path)
            case _:
                command.print(Frame.STDERR, f"{name}: not a command of the fake guest\n".encode())
                return 127, b""
        return 0, b""


def resolve(directory, path):
    """Return the absolute, normal form of a path."""
    return "/" + posixpath.normpath(posixpath.join(directory, path)).lstrip("/")
