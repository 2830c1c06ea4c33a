"""Transcripts replace the list of commands, metadata lasts, and runs have checkpoints."""

import json
from typing import Any

from alembic import op
from sqlalchemy import JSON, BigInteger, Column, Integer, Text, text

revision = "6"
down_revision = "5"

_COMMANDS = """
    SELECT commands.*, coalesce(sandboxes.owner, endings.owner, '') AS owner FROM commands
    LEFT JOIN sandboxes ON sandboxes.id = commands.sandbox_id
    LEFT JOIN endings ON endings.sandbox_id = commands.sandbox_id
    ORDER BY commands.id
"""
_ROW_BYTES = 100
_BATCH = 1000


def _steps_of(row: Any) -> list[tuple[int, str, dict[str, Any]]]:
    start = json.loads(row.start)
    facts = {"pid": row.pid, "command": start["arguments"], "user": start["user"]}
    if not row.finish:
        return [(start["time"], "command", facts)]
    finish = json.loads(row.finish)
    is_workloads = finish["status"] == "timed_out" and not finish.get("was_starved")
    outcome = {
        "pid": row.pid,
        "status": finish["status"],
        "exitCode": finish["exit_code"],
        "stalledSeconds": round(finish["stalled_seconds"], 3),
        "fault": "platform" if finish.get("was_frozen") else "workload" if is_workloads else None,
    }
    return [(start["time"], "command", facts), (finish["time"], "finish", outcome)]


def upgrade() -> None:
    """Add the tables and columns, and turn each recorded command into steps."""
    for table in ("tags", "entries", "endings"):
        op.add_column(table, Column("metadata", JSON, nullable=False, server_default="{}"))
    op.add_column("refusals", Column("outcome", Text, nullable=False, server_default="refused"))
    op.create_table(
        "run_intents", Column("id", Text, primary_key=True), Column("intent", JSON, nullable=False)
    )
    steps = op.create_table(
        "steps",
        Column("id", Integer, primary_key=True, autoincrement=False),
        Column("sandbox_id", Text, nullable=False, index=True),
        Column("owner", Text, nullable=False, server_default=""),
        Column("time", BigInteger, nullable=False),
        *(Column(name, Text, nullable=False) for name in ("kind", "facts")),
    )
    position = 0
    for batch in op.get_bind().execute(text(_COMMANDS)).partitions(_BATCH):
        rows = []
        for row in batch:
            for time, kind, facts in _steps_of(row):
                position += _ROW_BYTES + len(json.dumps(facts))
                values = {"id": position, "sandbox_id": row.sandbox_id, "owner": row.owner}
                rows.append(values | {"time": time, "kind": kind, "facts": json.dumps(facts)})
        op.bulk_insert(steps, rows)
    op.drop_table("commands")
