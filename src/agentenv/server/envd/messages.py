"""The classes of messages.proto, whose types are in the generated messages.pyi.

They are built from protoc's descriptors, in a pool of their own. A `_pb2.py` would join the pool
that all libraries in the process share, and refuse a protobuf runtime older than its protoc.
"""

from pathlib import Path

from google.protobuf import descriptor_pb2, message_factory

_compiled = Path(__file__).with_suffix(".binpb").read_bytes()
_files = descriptor_pb2.FileDescriptorSet.FromString(_compiled).file
for _class in message_factory.GetMessages(_files).values():
    globals()[_class.__name__] = _class
