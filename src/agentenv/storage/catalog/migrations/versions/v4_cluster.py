"""What the nodes of a cluster share."""

from alembic import op
from sqlalchemy import JSON, BigInteger, Boolean, Column, Float, ForeignKey, Integer, Text

revision = "4"
down_revision = "3"


def _key(name: str) -> Column[str]:
    return Column(name, Text, primary_key=True)


def upgrade() -> None:
    """Create the tables of a cluster."""
    op.add_column("endings", Column("node_id", Text))
    op.create_table(
        "nodes",
        _key("id"),
        *(Column(name, Text, nullable=False) for name in ("url", "state")),
        Column("authority", Text),
        Column("lease_until", BigInteger, nullable=False),
        Column("ticket", BigInteger, nullable=False, index=True),
        Column("room", Integer, nullable=False),
        Column("load", Float, nullable=False),
        *(Column(name, JSON, nullable=False) for name in ("platforms", "report")),
    )
    op.create_table(
        "placements",
        _key("id"),
        Column("node_id", Text, index=True),
        *(Column(name, Text, nullable=False) for name in ("owner", "state", "template_id")),
        Column("alias", Text),
        Column("idempotency_key", Text, unique=True),
        *(Column(name, Integer, nullable=False) for name in ("vcpus", "memory_mib")),
        Column("started_at", BigInteger, nullable=False),
        Column("expires_at", BigInteger, index=True),
        *(Column(name, Boolean, nullable=False) for name in ("is_published", "is_moving")),
        Column("ancestor", Text, index=True),
        Column("platform", JSON(none_as_null=True)),
        Column("record", JSON, nullable=False),
    )
    for name, first in (("", []), ("state_", ["state"]), ("owner_", ["owner"])):
        op.create_index(f"ix_placements_{name}order", "placements", [*first, "started_at", "id"])
    op.create_table(
        "placement_metadata",
        Column(
            "sandbox_id", Text, ForeignKey("placements.id", ondelete="CASCADE"), primary_key=True
        ),
        _key("key"),
        Column("value", Text, nullable=False),
    )
    op.create_table(
        "entries",
        *map(_key, ("template_id", "tag")),
        *(Column(name, Text, index=True) for name in ("node_id", "sandbox_id")),
        Column("snapshot_id", Text, nullable=False, index=True),
        *(Column(name, Text, nullable=False) for name in ("owner", "build_id")),
        *(Column(name, Text) for name in ("name", "recipe")),
        Column("created_at", BigInteger, nullable=False),
        Column("expires_at", BigInteger, index=True),
        Column("is_published", Boolean, nullable=False),
        *(Column(name, JSON(none_as_null=True)) for name in ("platform", "summary")),
    )
    op.create_index("ix_entries_order", "entries", ["owner", "created_at"])
    op.create_table(
        "ancestry",
        _key("snapshot_id"),
        Column("parent_id", Text),
        Column("root_id", Text, nullable=False, index=True),
        Column("template_id", Text),
    )
    op.create_table("homes", _key("subject"), Column("node_id", Text, nullable=False))
    op.create_table(
        "holdings",
        *map(_key, ("subject", "node_id")),
        Column("used_at", BigInteger, nullable=False, index=True),
    )
    op.create_index("ix_holdings_latest", "holdings", ["subject", "used_at"])
