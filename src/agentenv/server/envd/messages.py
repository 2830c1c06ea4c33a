"""The messages of E2B's two Connect services, for their binary form."""

import re
from functools import cache

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, timestamp_pb2
from google.protobuf.message import Message

# Each field is its number, its name and its type. A type that ends in * is repeated.
_MESSAGES = {
    "Empty": "",
    "Config": "1 cmd string, 2 args string*, 3 envs map, 4 cwd string",
    "Size": "1 cols uint32, 2 rows uint32",
    "Pty": "1 size Size",
    "Selector": "1 pid uint32, 2 tag string",
    "Input": "1 stdin bytes, 2 pty bytes",
    "Start": "1 process Config, 2 pty Pty, 3 tag string, 4 stdin bool",
    "Select": "1 process Selector",
    "Update": "1 process Selector, 2 pty Pty",
    "SendInput": "1 process Selector, 2 input Input",
    "InputData": "2 input Input",
    "StreamInput": "1 start Select, 2 data InputData, 3 keepalive Empty",
    "SendSignal": "1 process Selector, 2 signal int32",
    "Process": "1 config Config, 2 pid uint32, 3 tag string",
    "Processes": "1 processes Process*",
    "Started": "1 pid uint32",
    "Output": "1 stdout bytes, 2 stderr bytes, 3 pty bytes",
    "Ended": "1 exitCode sint32, 2 exited bool, 3 status string, 4 error string",
    "ProcessEvent": "1 start Started, 2 data Output, 3 end Ended, 4 keepalive Empty",
    "ProcessNews": "1 event ProcessEvent",
    "Path": "1 path string, 2 depth uint32",
    "Move": "1 source string, 2 destination string",
    "Entry": (
        "1 name string, 2 type FileType, 3 path string, 4 size int64, 5 mode uint32,"
        " 6 permissions string, 7 owner string, 8 group string, 9 modifiedTime Timestamp,"
        " 10 symlinkTarget string, 11 metadata map"
    ),
    "OneEntry": "1 entry Entry",
    "Entries": "1 entries Entry*",
    "Watch": "1 path string, 2 recursive bool, 3 includeEntry bool, 4 allowNetworkMounts bool",
    "Watcher": "1 watcherId string",
    "FileEvent": "1 name string, 2 type EventType, 3 entry Entry",
    "FileEvents": "1 events FileEvent*",
    "FileNews": "1 start Empty, 2 filesystem FileEvent, 3 keepalive Empty",
}
_ENUMS = {
    "FileType": ("FILE_TYPE", "UNSPECIFIED FILE DIRECTORY SYMLINK"),
    "EventType": ("EVENT_TYPE", "UNSPECIFIED CREATE WRITE REMOVE RENAME CHMOD"),
}
_Field = descriptor_pb2.FieldDescriptorProto


def _add_fields(message: descriptor_pb2.DescriptorProto, fields: str) -> None:
    for number, name, kind, star in re.findall(r"(\d+) (\w+) (\w+)(\*?)", fields):
        label = _Field.LABEL_REPEATED if star or kind == "map" else _Field.LABEL_OPTIONAL
        field = message.field.add(name=name, number=int(number), label=label)
        if kind == "map":
            pair = message.nested_type.add(name=f"{name.title()}Entry")
            pair.options.map_entry = True
            _add_fields(pair, "1 key string, 2 value string")
            field.type, field.type_name = _Field.TYPE_MESSAGE, f".{message.name}.{pair.name}"
        elif kind.islower():
            field.type = _Field.Type.Value(f"TYPE_{kind.upper()}")
        else:
            field.type = _Field.TYPE_ENUM if kind in _ENUMS else _Field.TYPE_MESSAGE
            field.type_name = f".google.protobuf.{kind}" if kind == "Timestamp" else f".{kind}"


@cache
def _pool() -> descriptor_pool.DescriptorPool:
    # As proto2, in which every field knows whether it was sent.
    file = descriptor_pb2.FileDescriptorProto(
        name="e2b", dependency=[timestamp_pb2.DESCRIPTOR.name]
    )
    for name, (prefix, values) in _ENUMS.items():
        kind = file.enum_type.add(name=name)
        for number, value in enumerate(values.split()):
            kind.value.add(name=f"{prefix}_{value}", number=number)
    for name, fields in _MESSAGES.items():
        _add_fields(file.message_type.add(name=name), fields)
    pool = descriptor_pool.DescriptorPool()
    for each in (timestamp_pb2.DESCRIPTOR.serialized_pb, file.SerializeToString()):
        pool.AddSerializedFile(each)
    return pool


def new(name: str) -> Message:
    return message_factory.GetMessageClass(_pool().FindMessageTypeByName(name))()
