"""What the server counts and times, for Prometheus. No label names a sandbox or a key."""

import contextlib
import time
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector

REGISTRY = CollectorRegistry()
_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 1800)

ProcessCollector(registry=REGISTRY)
OPERATIONS = Histogram(
    "aenv_operation_seconds",
    "How long requests, and the server's own operations, take.",
    ("operation", "outcome"),
    buckets=_BUCKETS,
    registry=REGISTRY,
)
ENDINGS = Counter("aenv_endings", "Sandboxes that ended.", ("reason", "fault"), registry=REGISTRY)
STALLS = Counter(
    "aenv_stall_seconds",
    "How long the host held up sandboxes.",
    ("resource",),
    registry=REGISTRY,
)


@contextlib.contextmanager
def timing(operation: str) -> Iterator[None]:
    """Record how long the body takes, and whether it fails, under an operation's name."""
    began = time.monotonic()
    outcome = "failed"
    try:
        yield
        outcome = "ok"
    finally:
        OPERATIONS.labels(operation, outcome).observe(time.monotonic() - began)
