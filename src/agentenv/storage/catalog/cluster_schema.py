"""The tables that only a cluster's database fills. It also uses `api_keys`, `endings`, `facts`."""

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Float,
    ForeignKey,
    Index,
    Integer,
    Table,
    Text,
)

from agentenv.storage.catalog.schema import metadata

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
