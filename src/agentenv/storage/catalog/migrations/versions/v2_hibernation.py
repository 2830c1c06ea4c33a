"""Sandboxes hibernate, and have disks that were named before them."""

from alembic import op
from sqlalchemy import BigInteger, Column, Text

revision = "2"
down_revision = "1"


def upgrade() -> None:
    """Add the columns of hibernation, and fill them in for running sandboxes."""
    op.add_column("sandboxes", Column("disk", Text))
    op.add_column("sandboxes", Column("hibernated_at", BigInteger))
    op.add_column(
        "sandboxes", Column("hibernated_for", BigInteger, nullable=False, server_default="0")
    )
    op.execute("UPDATE sandboxes SET disk = id || '.upper' WHERE vm_id IS NOT NULL")
    op.execute(
        "UPDATE sandboxes SET hibernated_at = resumed_at WHERE state = 'running' AND vm_id IS NULL"
    )
    op.create_index("ix_sandboxes_state_order", "sandboxes", ["state", "started_at", "id"])
