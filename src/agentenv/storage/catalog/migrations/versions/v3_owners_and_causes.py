"""Things have owners, snapshots have parents, endings have causes, and commands are remembered."""

import json

from alembic import op
from sqlalchemy import JSON, BigInteger, Column, Integer, Text, text

revision = "3"
down_revision = "2"

# SQLite's constraints have no names until they are given some.
_AS_POSTGRESQL = {"uq": "%(table_name)s_%(column_0_name)s_key"}
# By how the text begins. The first that fits.
_CAUSES = (
    ("it was killed", "killed", "workload"),
    ("it reached its timeout", "expired", "workload"),
    ("it was paused for longer", "expired", "workload"),
    ("its guest shut down", "guest_shutdown", "workload"),
    ("its guest's kernel panicked", "guest_panic", "workload"),
    ("it did not start", "start_failure", "platform"),
    ("it was lost: its VMM ended while", "node_lost", "platform"),
    ("it was lost: the server's storage", "storage_failure", "platform"),
    ("it was lost: the snapshot is lost", "storage_failure", "platform"),
    ("the snapshot is lost", "storage_failure", "platform"),
    ("it was lost", "vmm_crash", "platform"),
)


def _owner() -> Column[str]:
    return Column("owner", Text, nullable=False, server_default="")


def _add_owners() -> None:
    for table in ("sandboxes", "endings"):
        op.add_column(table, _owner())
    op.create_index("ix_sandboxes_owner_order", "sandboxes", ["owner", "started_at", "id"])
    for table in ("templates", "volumes"):
        with op.batch_alter_table(table, naming_convention=_AS_POSTGRESQL) as batch:
            batch.drop_constraint(f"{table}_name_key", type_="unique")
            batch.add_column(_owner())
        op.create_index(f"ix_{table}_name", table, ["name", "owner"], unique=True)
    op.create_table(
        "api_keys",
        Column("name", Text, primary_key=True),
        Column("digest", Text, nullable=False, unique=True),
        Column("quotas", JSON, nullable=False),
        Column("created_at", BigInteger, nullable=False),
    )


def _add_parents() -> None:
    op.add_column("snapshots", Column("parent_id", Text))
    op.create_index("ix_snapshots_parent_id", "snapshots", ["parent_id"])
    db, change = op.get_bind(), text("UPDATE snapshots SET parent_id = :parent WHERE id = :id")
    for key, manifest in db.execute(text("SELECT id, manifest FROM snapshots")).all():
        db.execute(change, {"id": key, "parent": json.loads(manifest)["parent"]})


def _add_causes() -> None:
    op.add_column("endings", Column("kind", Text, nullable=False, server_default="unknown"))
    op.add_column("endings", Column("fault", Text))
    change = text(
        "UPDATE endings SET kind = :kind, fault = :fault WHERE fault IS NULL AND reason LIKE :words"
    )
    for words, kind, fault in _CAUSES:
        op.get_bind().execute(change, {"words": f"{words}%", "kind": kind, "fault": fault})


def upgrade() -> None:
    """Add owners, snapshots' parents, endings' causes and the table of commands."""
    _add_owners()
    _add_parents()
    _add_causes()
    op.create_table(
        "commands",
        Column("id", Integer, primary_key=True),
        Column("sandbox_id", Text, nullable=False, index=True),
        Column("pid", BigInteger, nullable=False),
        Column("start", JSON, nullable=False),
        Column("finish", JSON(none_as_null=True)),
    )
