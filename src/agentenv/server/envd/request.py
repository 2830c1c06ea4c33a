"""A request that has been let through to a sandbox. Whichever process has it can answer it."""

from dataclasses import dataclass, field

from agentenv.runtime.guest.history import Stall
from agentenv.runtime.records import SandboxOptions


@dataclass(frozen=True)
class SandboxRequest:
    sandbox_id: str
    port: int
    path: bytes
    options: SandboxOptions
    # For requests that name neither.
    user: str
    workdir: str
    # For a command, all that it starts with. Otherwise only the sandbox's own.
    environment: dict[str, str] = field(repr=False)
    # No header that holds one of these is passed on to the guest.
    secrets: tuple[bytes, ...] = field(repr=False)
    request_id: str
    # How long the host kept it waiting before it got this far.
    stall: Stall
