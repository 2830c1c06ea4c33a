"""An API key can be one that only reads metrics."""

from alembic import op
from sqlalchemy import Column, Text

revision = "5"
down_revision = "4"


def upgrade() -> None:
    """Give every key the usual scope."""
    op.add_column("api_keys", Column("scope", Text, nullable=False, server_default="sandboxes"))
