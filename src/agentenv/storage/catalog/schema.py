"""The tables as they are today. A change here needs a migration. Times are Unix microseconds."""

import time
from typing import Any

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Float,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
)

metadata = MetaData()


def now() -> int:
    """Return the time in Unix microseconds."""
    return time.time_ns() // 1000


def _labels() -> Column[Any]:
    """Return a column for the metadata that a snapshot or an ended sandbox is found by."""
    return Column("metadata", JSON, nullable=False, server_default="{}")


def _owner() -> Column[str]:
    """Return a column for the name of an API key, which is empty for the operator."""
    return Column("owner", Text, nullable=False, server_default="")


api_keys = Table(
    "api_keys",
    metadata,
    Column("name", Text, primary_key=True),
    # The key's SHA-256.
    Column("digest", Text, nullable=False, unique=True),
    Column("quotas", JSON, nullable=False),
    # "sandboxes", or "metrics" for a key that only reads those.
    Column("scope", Text, nullable=False, server_default="sandboxes"),
    Column("created_at", BigInteger, nullable=False),
)

layers = Table(
    "layers",
    metadata,
    Column("id", Text, primary_key=True),
    Column("state", Text, nullable=False, index=True),
    Column("stored_bytes", BigInteger, nullable=False),
    # Until it is durable, a layer lasts only as long as this boot of the host.
    Column("boot_id", Text, nullable=False),
    # The stopped VMM whose memory is a frozen layer's only copy.
    Column("vm_id", Text),
    # Once it is in the repository: its digest, and all that is needed to read it there.
    Column("digest", Text, index=True),
    Column("packed", JSON(none_as_null=True)),
)

snapshots = Table(
    "snapshots",
    metadata,
    Column("id", Text, primary_key=True),
    Column("manifest", Text, nullable=False),
    Column("device_state", LargeBinary, nullable=False),
    # What a guest reads just after a restore: its own trace, or else an ancestor's.
    Column("trace", LargeBinary, nullable=False),
    Column("has_own_trace", Boolean, nullable=False),
    # Its nearest ancestor that has not been deleted here. Another node may have it.
    Column("parent_id", Text, index=True),
)

snapshot_layers = Table(
    "snapshot_layers",
    metadata,
    Column("snapshot_id", ForeignKey("snapshots.id", ondelete="CASCADE"), primary_key=True),
    Column("layer_id", ForeignKey("layers.id"), primary_key=True, index=True),
)

templates = Table(
    "templates",
    metadata,
    Column("id", Text, primary_key=True),
    Column("name", Text),
    # "build", "image", "upload", or what `base` was made from. NULL if taken from a sandbox.
    Column("recipe", Text),
    Column("created_at", BigInteger, nullable=False, index=True),
    Column("spawn_count", BigInteger, nullable=False),
    Column("spawned_at", BigInteger),
    _owner(),
    Index("ix_templates_name", "name", "owner", unique=True),
)

tags = Table(
    "tags",
    metadata,
    Column("template_id", ForeignKey("templates.id", ondelete="CASCADE"), primary_key=True),
    Column("tag", Text, primary_key=True),
    Column("snapshot_id", ForeignKey("snapshots.id"), nullable=False, index=True),
    # The snapshot's ID, if no build made it.
    Column("build_id", Text, nullable=False),
    Column("sandbox_id", Text, index=True),
    Column("created_at", BigInteger, nullable=False, index=True),
    Column("expires_at", BigInteger, index=True),
    # The checksum of its commit in the repository.
    Column("edition", Text),
    # When it was looked up there, if another node made it.
    Column("borrowed_at", BigInteger),
    _labels(),
)

# Changes to tags that are not yet published to the repository.
name_changes = Table(
    "name_changes",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("template_id", Text, nullable=False, index=True),
    Column("tag", Text, nullable=False),
    Column("time", BigInteger, nullable=False),
)

# Repository objects that keep this node's layers from collection. A pin briefly outlasts its layer.
pins = Table(
    "pins",
    metadata,
    Column("key", Text, primary_key=True),
    Column("layer_id", Text, nullable=False),
)

# How far a paused sandbox has been published, and the number of its latest ownership record.
offers = Table(
    "offers",
    metadata,
    Column("sandbox_id", Text, primary_key=True),
    Column("state", Text, nullable=False, index=True),
    Column("generation", BigInteger, nullable=False),
)

# Named values: which repository the catalog refers to, and this node's ID in it.
facts = Table(
    "facts",
    metadata,
    Column("name", Text, primary_key=True),
    Column("value", Text, nullable=False),
)

builds = Table(
    "builds",
    metadata,
    Column("id", Text, primary_key=True),
    Column(
        "template_id", ForeignKey("templates.id", ondelete="CASCADE"), nullable=False, index=True
    ),
    Column("status", Text, nullable=False),
    # The tags and sizes that were asked for.
    Column("wanted", JSON, nullable=False),
    Column("created_at", BigInteger, nullable=False),
    Column("updated_at", BigInteger, nullable=False),
    Column("snapshot_id", ForeignKey("snapshots.id"), index=True),
    # Once it has ended: its lines of time, level and text, and why it failed.
    Column("log", JSON, nullable=False),
    Column("reason", JSON),
)

# The build cache.
cached = Table(
    "cached",
    metadata,
    Column("key", Text, primary_key=True),
    Column("snapshot_id", ForeignKey("snapshots.id"), nullable=False, index=True),
    # The top layer of the snapshot's disk.
    Column("layer_id", Text, nullable=False),
    Column("used_at", BigInteger, nullable=False),
)

# Where the rest of a layer that is fetched on demand is.
remote_layers = Table(
    "remote_layers",
    metadata,
    Column("layer_id", ForeignKey("layers.id", ondelete="CASCADE"), primary_key=True),
    Column("reference", JSON, nullable=False),
    Column("digest", Text, nullable=False, index=True),
    Column("size", BigInteger, nullable=False),
    Column("login", JSON),
)

# A template's disk, booted again at another size.
variants = Table(
    "variants",
    metadata,
    Column("source_id", ForeignKey("snapshots.id", ondelete="CASCADE"), primary_key=True),
    Column("key", Text, primary_key=True),
    Column("snapshot_id", ForeignKey("snapshots.id"), nullable=False, index=True),
)

sandboxes = Table(
    "sandboxes",
    metadata,
    Column("id", Text, primary_key=True),
    Column("state", Text, nullable=False, index=True),
    Column("template_id", Text, nullable=False),
    Column("alias", Text),
    Column("metadata", JSON, nullable=False),
    Column("environment", JSON, nullable=False),
    Column("on_timeout", Text, nullable=False),
    Column("idempotency_key", Text, unique=True),
    Column("vcpus", Integer, nullable=False),
    Column("memory_mib", Integer, nullable=False),
    Column("disk_mib", Integer, nullable=False),
    Column("started_at", BigInteger, nullable=False),
    Column("ends_at", BigInteger, nullable=False),
    Column("options", JSON, nullable=False),
    # When it last began to run.
    Column("resumed_at", BigInteger, nullable=False),
    # When a paused one is deleted.
    Column("expires_at", BigInteger, index=True),
    # Its latest checkpoint.
    Column("head", ForeignKey("snapshots.id"), nullable=False, index=True),
    # The snapshot whose memory its VMM has mapped, or its last one had.
    Column("origin", ForeignKey("snapshots.id"), index=True),
    # While it runs: its writable layer, its VMM, and its disk's name in blockd. A running sandbox
    # without a VMM hibernates, and is exactly its head. With no origin, it wakes at once.
    Column("upper", Text),
    Column("vm_id", Text),
    Column("disk", Text),
    # Since when it hibernates, and how long it had before that, in all.
    Column("hibernated_at", BigInteger),
    Column("hibernated_for", BigInteger, nullable=False, server_default="0"),
    # While it has no VMM: how much of each command's output has reached a client.
    Column("received", JSON, nullable=False),
    _owner(),
    Index("ix_sandboxes_owner_order", "owner", "started_at", "id"),
    Index("ix_sandboxes_order", "started_at", "id"),
    Index("ix_sandboxes_state_order", "state", "started_at", "id"),
)

sandbox_metadata = Table(
    "sandbox_metadata",
    metadata,
    Column("sandbox_id", ForeignKey("sandboxes.id", ondelete="CASCADE"), primary_key=True),
    Column("key", Text, primary_key=True),
    Column("value", Text, nullable=False),
)

endings = Table(
    "endings",
    metadata,
    Column("sandbox_id", Text, primary_key=True),
    Column("reason", Text, nullable=False),
    Column("ended_at", BigInteger, nullable=False, index=True),
    _owner(),
    # `reason` is in words. runtime/endings.py has the values of these two.
    Column("kind", Text, nullable=False, server_default="unknown"),
    Column("fault", Text),
    # In a cluster's database: the node that ended it, which has its log.
    Column("node_id", Text),
    _labels(),
)

# Sandboxes' transcripts.
steps = Table(
    "steps",
    metadata,
    # The size of all steps so far, so that the oldest beyond a limit are a range of IDs.
    Column("id", Integer, primary_key=True, autoincrement=False),
    Column("sandbox_id", Text, nullable=False, index=True),
    _owner(),
    Column("time", BigInteger, nullable=False),
    Column("kind", Text, nullable=False),
    # A JSON object, with the API's names.
    Column("facts", Text, nullable=False),
)

events = Table(
    "events",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("sandbox_id", Text, nullable=False, index=True),
    Column("time", BigInteger, nullable=False),
    Column("source", Text, nullable=False),
    Column("text", Text, nullable=False),
)

refusals = Table(
    "refusals",
    metadata,
    Column("sandbox_id", Text, primary_key=True),
    # Counts start again with each network namespace and each server.
    Column("epoch", Text, primary_key=True),
    Column("destination", Text, primary_key=True),
    Column("count", BigInteger, nullable=False),
    # "refused" by its policy, or "failed" on the way. An epoch has only one of the two.
    Column("outcome", Text, nullable=False, server_default="refused"),
)

# Work on a run's checkpoint that this node has begun, and must finish or undo after a crash.
run_intents = Table(
    "run_intents",
    metadata,
    Column("id", Text, primary_key=True),
    # training/run_checkpoints.py has its fields.
    Column("intent", JSON, nullable=False),
)

volumes = Table(
    "volumes",
    metadata,
    Column("id", Text, primary_key=True),
    Column("name", Text, nullable=False),
    *(Column(name, BigInteger, nullable=False) for name in ("root", "used_bytes")),
    _owner(),
    Index("ix_volumes_name", "name", "owner", unique=True),
)

# A volume's inodes. Their two times are in nanoseconds.
volume_nodes = Table(
    "volume_nodes",
    metadata,
    Column("id", BigInteger, primary_key=True),
    Column("volume_id", ForeignKey("volumes.id", ondelete="CASCADE"), nullable=False, index=True),
    *(Column(name, BigInteger, nullable=False) for name in ("mode", "uid", "gid", "size", "links")),
    *(Column(name, BigInteger, nullable=False) for name in ("modified_ns", "changed_ns", "parent")),
    Column("target", LargeBinary, nullable=False),
)

volume_entries = Table(
    "volume_entries",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("parent", ForeignKey("volume_nodes.id", ondelete="CASCADE"), nullable=False, index=True),
    Column("name", LargeBinary, nullable=False),
    Column("node", BigInteger, nullable=False),
    Index("ix_volume_entries_name", "parent", "name", unique=True),
)

# A snapshot that none of these names, and that no operation holds, is deleted.
snapshot_references = (
    tags.c.snapshot_id,
    builds.c.snapshot_id,
    cached.c.snapshot_id,
    variants.c.snapshot_id,
    sandboxes.c.head,
    sandboxes.c.origin,
)

# Only a cluster's database fills the tables below. It also uses `api_keys`, `endings` and `facts`.

nodes = Table(
    "nodes",
    metadata,
    Column("id", Text, primary_key=True),
    Column("url", Text, nullable=False),
    # The certificate of its own authority, if it has one.
    Column("authority", Text),
    # "ready", "draining" or "gone".
    Column("state", Text, nullable=False),
    # By the database's clock.
    Column("lease_until", BigInteger, nullable=False),
    # Its place on a ring, from which placement takes a few neighbours instead of reading them all.
    Column("ticket", BigInteger, nullable=False, index=True),
    # How many more sandboxes it can start, and the share in use of its memory or its CPUs.
    Column("room", Integer, nullable=False),
    Column("load", Float, nullable=False),
    # What it can restore, and what `/nodes` says of it.
    Column("platforms", JSON, nullable=False),
    Column("report", JSON, nullable=False),
)

placements = Table(
    "placements",
    metadata,
    Column("id", Text, primary_key=True),
    # Only this node may run it, unless it is paused and published. Then it is where it last ran.
    Column("node_id", Text, index=True),
    *(Column(name, Text, nullable=False) for name in ("owner", "state", "template_id")),
    Column("alias", Text),
    Column("idempotency_key", Text, unique=True),
    *(Column(name, Integer, nullable=False) for name in ("vcpus", "memory_mib")),
    Column("started_at", BigInteger, nullable=False),
    Column("expires_at", BigInteger, index=True),
    Column("is_published", Boolean, nullable=False),
    # Its node is handing it to another.
    Column("is_moving", Boolean, nullable=False),
    # The nearest named snapshot that it comes from.
    Column("ancestor", Text, index=True),
    # The platform that a node must have to restore its memory.
    Column("platform", JSON(none_as_null=True)),
    # The whole sandbox as JSON, without its environment variables.
    Column("record", JSON, nullable=False),
    Index("ix_placements_order", "started_at", "id"),
    Index("ix_placements_state_order", "state", "started_at", "id"),
    Index("ix_placements_owner_order", "owner", "started_at", "id"),
)

placement_metadata = Table(
    "placement_metadata",
    metadata,
    Column("sandbox_id", ForeignKey("placements.id", ondelete="CASCADE"), primary_key=True),
    Column("key", Text, primary_key=True),
    Column("value", Text, nullable=False),
)

# Every tag of every node.
entries = Table(
    "entries",
    metadata,
    *(Column(name, Text, primary_key=True) for name in ("template_id", "tag")),
    # The node that set it, and until it is published, the only one that has it.
    Column("node_id", Text, index=True),
    Column("sandbox_id", Text, index=True),
    Column("snapshot_id", Text, nullable=False, index=True),
    *(Column(name, Text, nullable=False) for name in ("owner", "build_id")),
    *(Column(name, Text) for name in ("name", "recipe")),
    Column("created_at", BigInteger, nullable=False),
    Column("expires_at", BigInteger, index=True),
    Column("is_published", Boolean, nullable=False),
    Column("platform", JSON(none_as_null=True)),
    # A template's item in the list of templates. Exactly one of its tags carries it.
    Column("summary", JSON(none_as_null=True)),
    _labels(),
    Index("ix_entries_order", "owner", "created_at"),
)

# The tree of users' snapshots. A row outlasts its snapshot, until its whole tree has gone.
ancestry = Table(
    "ancestry",
    metadata,
    Column("snapshot_id", Text, primary_key=True),
    Column("parent_id", Text),
    Column("root_id", Text, nullable=False, index=True),
    Column("template_id", Text),
)

# The node that has a template's builds, an owner's volumes, or one volume.
homes = Table(
    "homes",
    metadata,
    Column("subject", Text, primary_key=True),
    Column("node_id", Text, nullable=False),
)

# Nodes that have lately been sent a sandbox of a snapshot or an image, and so have its data.
holdings = Table(
    "holdings",
    metadata,
    *(Column(name, Text, primary_key=True) for name in ("subject", "node_id")),
    Column("used_at", BigInteger, nullable=False, index=True),
    Index("ix_holdings_latest", "subject", "used_at"),
)
