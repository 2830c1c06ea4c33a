"""envd's protocol, in front of a fake guest.

A connection belongs to the network slot, and each of its steps acts on the guest that runs there
at that moment. So it waits while the VM is stopped, and survives a move to a fresh VMM.
"""

import asyncio
import contextlib
import errno
import os
import stat

from agentenv import wire
from agentenv.runtime.guest.protocol import NO_SUCH_USER, Flush, Frame, Request
from agentenv.tasks import cancel
from fakes.guest import HOMES, Command, parse, resolve

_MAX_FRAME = 4 << 20
_PIECE = 256 * 1024
_FIRST_PID = 100
_DISK_BYTES = 1 << 30
# A guest that has been preloaded has the paths in this file.
PRELOADED = "/dev/preloaded"


def _take_user(fields):
    name = fields.text().partition(":")[0]
    user = {"0": "root", "1000": "user"}.get(name, name)
    if user not in HOMES:
        raise OSError(NO_SUCH_USER, f"invalid username: '{name}'")
    return user


def _take_path(fields, user):
    path = fields.text()
    if "\0" in path:
        raise OSError(errno.EINVAL, "a path cannot hold a NUL")
    if path == "~" or path.startswith("~/"):
        path = f".{path[1:]}"
    elif path.startswith("~"):
        raise OSError(errno.EINVAL, f"cannot expand another user's home in '{path}'")
    return resolve(HOMES[user], path)


def _take_target(fields):
    user = _take_user(fields)
    return user, _take_path(fields, user)


def _take_texts(fields):
    return [fields.text() for _ in range(fields.number())]


def _take_command(guest, fields, *, must_run=True):
    pid, tag = fields.number(), fields.text()
    for command in reversed(guest.running if must_run else guest.commands.values()):
        if command.tag == tag if tag else command.pid == pid:
            return command
    wanted = f"tag '{tag}'" if tag else f"pid {pid}"
    raise OSError(errno.ESRCH, f"process with {wanted} not found")


def _entry(guest, path):
    inode = guest.find(path)
    modified, metadata = divmod(inode.modified_ns, 10**9), wire.pack(*inode.metadata.items())
    owners = inode.owner, inode.owner
    return wire.pack(path, inode.mode, inode.mode, inode.size, modified, owners, "", metadata)


def _greet(guest, fields):
    fields.number(), fields.data()
    for _ in range(fields.number()):
        command, frames = guest.commands.get(fields.number()), fields.number()
        if command:
            command.received = max(command.received, min(frames, len(command.frames)))


def _start(guest, fields):
    tag, label = fields.text(), fields.text()
    has_input, timeout_ms = fields.number(), fields.number()
    user, directory = _take_target(fields)
    must_exist = fields.number()
    if not guest.is_directory(directory):
        if must_exist:
            raise OSError(errno.EINVAL, f"cwd '{directory}' does not exist")
        directory = "/"
    arguments, variables = _take_texts(fields), _take_texts(fields)
    if "\0" in "".join(arguments + variables):
        raise OSError(errno.EINVAL, "arguments and variables cannot hold a NUL")
    has_terminal = bool(fields.number())
    if has_terminal:
        fields.number(), fields.number()
    if fields.number() and arguments[0].startswith("missing"):
        raise OSError(errno.ENOENT, f"no directory in PATH has '{arguments[0]}'")
    command = Command(
        pid=_FIRST_PID + len(guest.commands),
        tag=tag,
        label=label,
        user=user,
        directory=directory,
        variables={"HOME": HOMES[user], "USER": user} | dict(v.split("=", 1) for v in variables),
        has_terminal=has_terminal,
        input=b"",
        is_input_open=bool(has_input or has_terminal),
        deadline=guest.uptime + timeout_ms / 1000 if timeout_ms else None,
        steps=parse(arguments),
    )
    guest.commands[command.pid] = command
    return command.pid, 0


def _attach(guest, fields):
    command = _take_command(guest, fields, must_run=False)
    # The end is sent again to whoever comes late.
    return command.pid, min(command.received, len(command.frames) - command.has_ended)


def _list_commands(guest, _):
    return wire.pack(*((command.pid, command.label) for command in reversed(guest.running)))


def _send_input(guest, fields):
    command, data = _take_command(guest, fields), fields.data()
    if command.has_terminal != fields.number():
        raise OSError(
            errno.EPIPE, f"the command has {'a' if command.has_terminal else 'no'} terminal"
        )
    if not command.is_input_open:
        raise OSError(errno.EPIPE, "stdin is closed, or the command was started without it")
    command.input += data


def _close_input(guest, fields):
    command = _take_command(guest, fields)
    if command.has_terminal:
        raise OSError(errno.EPIPE, "a terminal's input cannot be closed; send it Ctrl-D")
    command.is_input_open = False


def _resize(guest, fields):
    if not _take_command(guest, fields).has_terminal:
        raise OSError(errno.EINVAL, "the command has no terminal")


def _send_signal(guest, fields):
    _take_command(guest, fields).end(fields.number())


def _stat(guest, fields):
    return _entry(guest, _take_target(fields)[1])


def _list_directory(guest, fields):
    (_, path), depth = _take_target(fields), fields.number()
    guest.find(path)
    if not guest.is_directory(path):
        raise OSError(errno.EINVAL, f"path '{path}' is not a directory")
    depth += path.rstrip("/").count("/")
    return [_entry(guest, other) for other in guest.below(path) if other.count("/") <= depth]


def _make_directory(guest, fields):
    user, path = _take_target(fields)
    if guest.is_directory(path):
        raise OSError(errno.EEXIST, f"'{path}': {os.strerror(errno.EEXIST)}")
    if path in guest.files:
        raise OSError(errno.EINVAL, f"path '{path}' exists and is not a directory")
    guest.make_directories(path, user)
    return _entry(guest, path)


def _move(guest, fields):
    user, source = _take_target(fields)
    destination = _take_path(fields, user)
    guest.move(source, destination, user)
    return _entry(guest, destination)


def _remove(guest, fields):
    guest.remove(_take_target(fields)[1])


def _read_file(guest, fields):
    content = guest.read(_take_target(fields)[1])[fields.number() :][: fields.number()]
    return [content[start : start + _PIECE] for start in range(0, len(content), _PIECE)]


def _flush(guest, fields):
    mode = fields.number()
    if mode != Flush.THAW:
        guest.flush()
    if mode == Flush.KILL_AND_FREEZE:
        for command in guest.running:
            command.end(9)


def _measure(guest, _):
    used, memory = sum(inode.size for inode in guest.files.values()), guest.size.memory_bytes
    ticks = int(guest.uptime * 100)
    used += 32 << 20
    return wire.pack(
        ticks // 10, ticks, memory, memory - used, used, _DISK_BYTES, _DISK_BYTES - used
    )


def _mount_at(guest, source, where):
    try:
        guest.make_directories(resolve("/", where), "root")
    except OSError as error:
        message = f"cannot mount it at '{where}': {os.strerror(error.errno)}"
        raise OSError(error.errno, message) from None
    guest.mounts[where] = source


def _mount(guest, fields):
    place = fields.number(), fields.number(), fields.number(), fields.text()
    _mount_at(guest, place, fields.text())


def _mount_remote(guest, fields):
    _mount_at(guest, fields.text(), fields.text())


def _limit_disk(guest, fields):
    room = fields.number()
    guest.disk_room = None if room < 0 else room


def _preload(guest, fields):
    fields.number()
    guest.write(PRELOADED, " ".join(_take_texts(fields)).encode())
    return wire.pack(0)


def _set_up(guest, fields):
    if fields.number():
        for command in guest.running:
            command.end(9)
    for path in _take_texts(fields):
        guest.make_directories(path, "root")
    for _ in range(fields.number()):
        guest.write(fields.text(), fields.data(), "root")


def _pack(guest, fields):
    top, only_top = resolve("/", fields.text()), fields.number()
    guest.find(top)
    frames = []
    for path in [top] if only_top else [top, *guest.below(top)]:
        inode = guest.files[path]
        header = path[len(top.rstrip("/")) :] * (path != top), inode.mode, 0, "", 0, 0, inode.size
        frames.append((Frame.MEMBER, wire.pack(*header)))
        if inode.size and not only_top:
            frames.append((Frame.DATA, guest.read(path)))
    return frames


def _dial(_guest, _fields):
    raise OSError(errno.ECONNREFUSED, "the fake guest has no ports")


def _do_nothing(_guest, _fields):
    pass


# Each returns its answer's payload, or a list of the data frames that precede an empty answer.
_CALLS = {
    Request.GREET: _greet,
    Request.SET_CLOCK: _do_nothing,
    Request.LIST_COMMANDS: _list_commands,
    Request.SEND_INPUT: _send_input,
    Request.CLOSE_INPUT: _close_input,
    Request.SEND_SIGNAL: _send_signal,
    Request.RESIZE: _resize,
    Request.STAT: _stat,
    Request.LIST_DIRECTORY: _list_directory,
    Request.MAKE_DIRECTORY: _make_directory,
    Request.MOVE: _move,
    Request.REMOVE: _remove,
    Request.READ_FILE: _read_file,
    Request.FLUSH: _flush,
    Request.GROW: _do_nothing,
    Request.MOUNT: _mount,
    Request.MOUNT_REMOTE: _mount_remote,
    Request.DIAL: _dial,
    Request.MEASURE: _measure,
    Request.RECLAIM: _do_nothing,
    Request.LIMIT_DISK: _limit_disk,
    Request.PRELOAD: _preload,
    Request.SET_UP: _set_up,
}


class Connection:
    """One connection to envd, which carries one request."""

    def __init__(self, slot, reader, writer):
        self._slot, self._reader, self._writer = slot, reader, writer

    async def _send(self, kind, payload=b""):
        if self._writer.is_closing():
            raise EOFError
        self._writer.write(wire.frame(kind, payload))
        await self._writer.drain()

    async def _receive(self):
        return await wire.read_frame(self._reader, _MAX_FRAME)

    async def serve(self):
        with contextlib.suppress(EOFError, ConnectionError):
            kind, payload = await self._receive()
            try:
                await self._answer(kind, payload[8:])
            except OSError as error:
                await self._send(wire.ERROR, wire.pack(error.errno or 0, error.strerror or ""))
            # Closing with unread data would reset the connection, and lose the answer.
            while await self._reader.read(_PIECE):
                pass

    async def _answer(self, kind, payload):
        def call(handler):
            return self._slot.in_guest(lambda guest: handler(guest, wire.Fields(payload)))

        if kind in (Request.START, Request.ATTACH):
            await self._follow(*await call(_start if kind == Request.START else _attach))
        elif kind == Request.WRITE_FILE:
            await self._write_file(wire.Fields(payload))
        elif kind == Request.RECORD_OPENS:
            await self._record_opens()
        elif kind == Request.UNPACK:
            await self._unpack(_take_user(wire.Fields(payload)))
        elif kind == Request.PACK:
            for frame in await call(_pack):
                await self._send(*frame)
            await self._send(wire.OK)
        elif kind in _CALLS:
            answer = await call(_CALLS[kind]) or b""
            if isinstance(answer, list):
                for piece in answer:
                    await self._send(Frame.DATA, piece)
                answer = b""
            await self._send(wire.OK, answer)
        else:
            raise OSError(errno.ENOSYS, f"the fake envd does not know request {kind}")

    async def _record_opens(self):
        """Report each absolute path that a command has printed."""

        def printed(guest):
            frames = [frame for command in guest.commands.values() for frame in command.frames]
            words = b" ".join(data for kind, data in frames if kind == Frame.STDOUT).split()
            return [word for word in words if word.startswith(b"/")]

        await self._send(wire.OK)
        await self._receive()
        await self._send(Frame.DATA, wire.pack(*await self._slot.in_guest(printed)))
        await self._send(wire.OK)

    async def _receive_content(self):
        """Return the data frames' content, and the frame that follows them."""
        pieces = []
        while True:
            kind, payload = await self._receive()
            if kind != Frame.DATA:
                return b"".join(pieces), kind, payload
            pieces.append(payload)

    async def _write_file(self, fields):
        user, path = _take_target(fields)
        metadata = [(fields.text(), fields.text()) for _ in range(fields.number())]

        def write(guest):
            guest.write(path, content, user, metadata)
            return _entry(guest, path)

        content = b""
        await self._slot.in_guest(write)
        await self._send(wire.OK)
        content, _, _ = await self._receive_content()
        await self._send(wire.OK, await self._slot.in_guest(write))

    async def _unpack(self, owner):
        await self._send(wire.OK)
        members = []
        _, kind, payload = await self._receive_content()
        while kind == Frame.MEMBER:
            member = wire.Fields(payload)
            content, kind, payload = await self._receive_content()
            members.append((resolve("/", member.text()), member.number(), content))

        def unpack(guest):
            for path, mode, content in members:
                if stat.S_ISDIR(mode):
                    guest.make_directories(path, owner)
                else:
                    guest.write(path, content, owner)
                    guest.files[path].mode = mode

        await self._slot.in_guest(unpack)
        await self._send(wire.OK)

    async def _follow(self, pid, position):
        await self._send(wire.OK, wire.pack(pid, position))
        sending = self._slot.host.spawn(self._send_output(pid, position))

        def note_receipt(guest):
            command = guest.commands[pid]
            command.received = max(command.received, received)

        try:
            while True:
                received = wire.Fields((await self._receive())[1]).number()
                await self._slot.in_guest(note_receipt)
        finally:
            await cancel(sending)

    async def _send_output(self, pid, position):
        def new_frames(guest):
            return guest.commands[pid].frames[position:]

        with contextlib.suppress(EOFError, ConnectionError):
            while True:
                for kind, content in await self._slot.in_guest(new_frames, until_true=True):
                    await self._send(kind, wire.pack(content) if kind == Frame.END else content)
                    position += 1


async def serve(slot, connection):
    """Answer the request that arrives on a socket."""
    with connection:
        reader, writer = await asyncio.open_unix_connection(sock=connection.dup())
    try:
        await Connection(slot, reader, writer).serve()
    finally:
        writer.transport.abort()
