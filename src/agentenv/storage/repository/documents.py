"""The repository's keys, and the documents that are stored under them."""

import json
import re
import time
from typing import Annotated, Any, Literal, NamedTuple, Self

import zstandard
from blake3 import blake3
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from agentenv.config.validation import explained, first_problem
from agentenv.errors import ChecksumMismatch, FormatError

VERSION = 1
CHECKSUM_SIZE = 32

IDENTITY, NODES, PINS, LAYERS = "identity/", "nodes/", "pins/", "layers/"
TEMPLATES, SANDBOXES, TRACES, COLLECTIONS = "templates/", "sandboxes/", "traces/", "collections/"
RUNS = "runs/"

_OWNERSHIP_KEY = re.compile(r"sandboxes/(\w+)/(\d{10})\.(paused|taken)\.(\w+)")


class _Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, ser_json_bytes="base64", val_json_bytes="base64")


class Document(_Frozen):
    """A small object of the repository: checksummed, compressed JSON with a version."""

    version: int = VERSION

    def encode(self, key: str) -> bytes:
        """Return the stored form. Its leading checksum also serves as the document's *edition*."""
        body = zstandard.compress(self.model_dump_json().encode(), 1)
        return blake3(key.encode() + b"\0" + body).digest() + body

    @classmethod
    def decode(cls, key: str, content: bytes) -> Self:
        """Parse the stored form, raising FormatError if it is damaged or too new."""
        checksum, body = content[:CHECKSUM_SIZE], content[CHECKSUM_SIZE:]
        if blake3(key.encode() + b"\0" + body).digest() != checksum:
            raise ChecksumMismatch(f"the repository's {key} is damaged: its checksum is wrong")
        try:
            text = zstandard.decompress(body)
            version = json.loads(text)["version"]
            if version > VERSION:
                raise FormatError(
                    f"the repository's {key} has version {version}, and this release reads up to"
                    f" {VERSION}; upgrade"
                )
            return cls.model_validate_json(text)
        except (ValidationError, ValueError, KeyError, TypeError, zstandard.ZstdError) as error:
            problem = first_problem(error)
            raise FormatError(f"the repository's {key} is malformed: {problem}") from error


class Packed(_Frozen):
    """A reference to a layer's object in the repository."""

    digest: Annotated[
        str, Field(pattern="^[0-9a-f]{64}$"), explained("must be 64 hexadecimal digits")
    ]
    # The size of the layer's file.
    size: Annotated[int, Field(gt=0, le=1 << 43)]
    chunks: Annotated[int, Field(gt=0, le=1 << 27)]

    @property
    def key(self) -> str:
        """The object's key."""
        return LAYERS + self.digest


class Origin(_Frozen):
    """A reference to an overlaybd layer, which stays in its registry."""

    reference: list[str]
    digest: str
    size: int


class StoredLayer(_Frozen):
    """A layer of a commit: where it is kept, and how much data it has."""

    place: Packed | Origin
    stored_bytes: int


class Commit(Document):
    """A published snapshot. Its `subject` is the tag or the paused sandbox that it belongs to."""

    snapshot_id: Annotated[str, Field(pattern="^[0-9a-f-]{36}$"), explained("must be a UUID")]
    manifest: str
    device_state: bytes
    # By the names that the manifest uses.
    layers: dict[str, StoredLayer]
    trace: bytes = b""
    # Its nearest ancestor that had a name.
    parent_id: str | None = None
    subject: dict[str, Any] = Field(default_factory=dict)
    # Unix microseconds.
    expires_at: int | None = None

    @property
    def has_expired(self) -> bool:
        """Whether its expiry has passed."""
        return self.expires_at is not None and self.expires_at <= time.time() * 10**6

    @property
    def packed(self) -> list[Packed]:
        """The layers that are kept in the repository, and not in a registry."""
        return [each.place for each in self.layers.values() if isinstance(each.place, Packed)]


class Trace(Document):
    """What a snapshot's guests read first, if that was recorded after its commit."""

    units: bytes


class NodeDocument(Document):
    """A node's record, which it rewrites regularly to keep its pins alive."""

    host: str
    # Where it serves its peers, if it does.
    addresses: list[str]


class Notice(Document):
    """The keys that a garbage collection is about to delete."""

    keys: frozenset[str]


class OwnershipRecord(NamedTuple):
    """A step in a sandbox's history, spelled in a key. The latest says who may run it."""

    sandbox_id: str
    generation: int
    kind: Literal["paused", "taken"]
    node_id: str

    @property
    def key(self) -> str:
        """The record's key. Keys sort by generation."""
        return f"{SANDBOXES}{self.sandbox_id}/{self.generation:010}.{self.kind}.{self.node_id}"

    @classmethod
    def of(cls, key: str) -> Self | None:
        """Parse a key, or return None if it is not an ownership record's."""
        found = _OWNERSHIP_KEY.fullmatch(key)
        if not found:
            return None
        return cls(found[1], int(found[2]), "paused" if found[3] == "paused" else "taken", found[4])


def is_key(text: str, prefix: str) -> bool:
    """Return whether `text` is a well-formed key under `prefix`."""
    return re.fullmatch(rf"{prefix}\w+/\w[\w.]*", text, re.ASCII) is not None


def is_commit(key: str) -> bool:
    """Return whether the object under `key` is a `Commit`."""
    record = OwnershipRecord.of(key)
    return record.kind == "paused" if record else key.startswith(TEMPLATES)


def tag_key(template_id: str, tag: str) -> str:
    """Return the key of a tag's commit."""
    return f"{TEMPLATES}{template_id}/{blake3(tag.encode()).hexdigest(16)}"


def run_key(owner: str, name: str | None) -> str:
    """Return the key of a run's checkpoint, or without a name, the prefix of all of an owner's."""
    own = "" if name is None else blake3(name.encode()).hexdigest(16)
    return f"{RUNS}{blake3(owner.encode()).hexdigest(16)}/{own}"


def pin_key(digest: str, node_id: str, layer_id: str) -> str:
    """Return a pin's key. It has the layer's local ID, so a late delete spares a later pin."""
    return f"{PINS}{digest}/{node_id}.{layer_id}"


def pin_of(key: str) -> tuple[str, str]:
    """Return the layer's digest and the node's ID in a pin's key."""
    digest, _, rest = key.removeprefix(PINS).partition("/")
    return digest, rest.partition(".")[0]
