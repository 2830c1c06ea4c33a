"""Layers, snapshots, templates, sandboxes and volumes."""

from alembic import op
from sqlalchemy import JSON, BigInteger, Boolean, Column, ForeignKey, Integer, LargeBinary, Text

revision = "1"
down_revision = None


def _key(name: str, target: str | None = None) -> Column[str]:
    owner = [ForeignKey(target, ondelete="CASCADE")] if target else []
    return Column(name, Text, *owner, primary_key=True)


def _snapshot(name: str, nullable: bool = False) -> Column[str]:
    return Column(name, Text, ForeignKey("snapshots.id"), nullable=nullable, index=True)


def upgrade() -> None:
    """Create the first tables."""
    op.create_table(
        "layers",
        _key("id"),
        Column("state", Text, nullable=False, index=True),
        Column("stored_bytes", BigInteger, nullable=False),
        Column("boot_id", Text, nullable=False),
        Column("vm_id", Text),
        Column("digest", Text, index=True),
        Column("packed", JSON),
    )
    op.create_table(
        "snapshots",
        _key("id"),
        Column("manifest", Text, nullable=False),
        *(Column(name, LargeBinary, nullable=False) for name in ("device_state", "trace")),
        Column("has_own_trace", Boolean, nullable=False),
    )
    op.create_table(
        "snapshot_layers",
        _key("snapshot_id", "snapshots.id"),
        Column("layer_id", Text, ForeignKey("layers.id"), primary_key=True, index=True),
    )
    op.create_table(
        "templates",
        _key("id"),
        Column("name", Text, unique=True),
        Column("recipe", Text),
        Column("created_at", BigInteger, nullable=False, index=True),
        Column("spawn_count", BigInteger, nullable=False),
        Column("spawned_at", BigInteger),
    )
    owner = ForeignKey("templates.id", ondelete="CASCADE")
    op.create_table(
        "builds",
        _key("id"),
        Column("template_id", Text, owner, nullable=False, index=True),
        Column("status", Text, nullable=False),
        *(Column(name, JSON, nullable=False) for name in ("wanted", "log")),
        *(Column(name, BigInteger, nullable=False) for name in ("created_at", "updated_at")),
        _snapshot("snapshot_id", nullable=True),
        Column("reason", JSON),
    )
    op.create_table(
        "cached",
        _key("key"),
        _snapshot("snapshot_id"),
        Column("layer_id", Text, nullable=False),
        Column("used_at", BigInteger, nullable=False),
    )
    op.create_table(
        "remote_layers",
        _key("layer_id", "layers.id"),
        Column("reference", JSON, nullable=False),
        Column("digest", Text, nullable=False, index=True),
        Column("size", BigInteger, nullable=False),
        Column("login", JSON),
    )
    op.create_table(
        "tags",
        _key("template_id", "templates.id"),
        _key("tag"),
        _snapshot("snapshot_id"),
        Column("build_id", Text, nullable=False),
        Column("sandbox_id", Text, index=True),
        Column("created_at", BigInteger, nullable=False, index=True),
        Column("expires_at", BigInteger, index=True),
        Column("edition", Text),
        Column("borrowed_at", BigInteger),
    )
    op.create_table(
        "variants", _key("source_id", "snapshots.id"), _key("key"), _snapshot("snapshot_id")
    )
    op.create_table(
        "sandboxes",
        _key("id"),
        Column("state", Text, nullable=False, index=True),
        *(Column(name, Text, nullable=False) for name in ("template_id", "on_timeout")),
        *(Column(name, Text) for name in ("alias", "upper", "vm_id")),
        *(Column(name, JSON, nullable=False) for name in ("metadata", "environment", "received")),
        *(Column(name, Integer, nullable=False) for name in ("vcpus", "memory_mib", "disk_mib")),
        *(Column(name, BigInteger, nullable=False) for name in ("started_at", "ends_at")),
        Column("idempotency_key", Text, unique=True),
        Column("options", JSON, nullable=False),
        Column("resumed_at", BigInteger, nullable=False),
        Column("expires_at", BigInteger, index=True),
        _snapshot("head"),
        _snapshot("origin", nullable=True),
    )
    op.create_index("ix_sandboxes_order", "sandboxes", ["started_at", "id"])
    op.create_table(
        "sandbox_metadata",
        _key("sandbox_id", "sandboxes.id"),
        _key("key"),
        Column("value", Text, nullable=False),
    )
    op.create_table(
        "endings",
        _key("sandbox_id"),
        Column("reason", Text, nullable=False),
        Column("ended_at", BigInteger, nullable=False, index=True),
    )
    op.create_table(
        "events",
        Column("id", Integer, primary_key=True),
        Column("sandbox_id", Text, nullable=False, index=True),
        Column("time", BigInteger, nullable=False),
        *(Column(name, Text, nullable=False) for name in ("source", "text")),
    )
    op.create_table(
        "refusals",
        *map(_key, ("sandbox_id", "epoch", "destination")),
        Column("count", BigInteger, nullable=False),
    )
    _create_volumes()
    _create_sharing()


def _create_sharing() -> None:
    op.create_table(
        "name_changes",
        Column("id", Integer, primary_key=True),
        Column("template_id", Text, nullable=False, index=True),
        Column("tag", Text, nullable=False),
        Column("time", BigInteger, nullable=False),
    )
    op.create_table("pins", _key("key"), Column("layer_id", Text, nullable=False))
    op.create_table(
        "offers",
        _key("sandbox_id"),
        Column("state", Text, nullable=False, index=True),
        Column("generation", BigInteger, nullable=False),
    )
    op.create_table("facts", _key("name"), Column("value", Text, nullable=False))


def _create_volumes() -> None:
    def numbers(names: str) -> list[Column[int]]:
        return [Column(name, BigInteger, nullable=False) for name in names.split()]

    op.create_table(
        "volumes",
        _key("id"),
        Column("name", Text, nullable=False, unique=True),
        *numbers("root used_bytes"),
    )
    owner = ForeignKey("volumes.id", ondelete="CASCADE")
    op.create_table(
        "volume_nodes",
        Column("id", BigInteger, primary_key=True),
        Column("volume_id", Text, owner, nullable=False, index=True),
        *numbers("mode uid gid size links modified_ns changed_ns parent"),
        Column("target", LargeBinary, nullable=False),
    )
    owner = ForeignKey("volume_nodes.id", ondelete="CASCADE")
    op.create_table(
        "volume_entries",
        Column("id", Integer, primary_key=True),
        Column("parent", BigInteger, owner, nullable=False, index=True),
        Column("name", LargeBinary, nullable=False),
        *numbers("node"),
    )
    op.create_index("ix_volume_entries_name", "volume_entries", ["parent", "name"], unique=True)
