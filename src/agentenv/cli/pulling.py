"""Lists of images, each of which becomes the template that `Sandbox.create(image)` uses."""

import contextlib
import re
from collections.abc import Sequence

from agentenv.cli.batches import for_each
from agentenv.cli.client import Refusal, Server, route
from agentenv.errors import AenvError, InvalidRequest
from agentenv.templates.oci import references

# For the sandbox that proves an image, should this process die before deleting it.
_TRIAL_SECONDS = 30


def read_list(content: bytes, source: str) -> list[str]:
    """One a line. `#` begins a comment."""
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise InvalidRequest(f"{source} is not UTF-8 text; save it as that")
    return [name for line in re.split("[\r\n]", text) if (name := line.partition("#")[0].strip())]


def pull_all(
    server: Server, images: Sequence[str], cpu: int | None, memory: int | None, jobs: int
) -> None:
    def pull(image: str) -> str:
        known = route("/snapshots/{}", references.parse(image))
        # Only a create can tell whether it has been booted at that size.
        if not (cpu or memory) and server.find(known):
            return f"Already have {image}"
        body = {"image": image, "cpuCount": cpu, "memoryMB": memory, "secure": True}
        body |= {"timeout": _TRIAL_SECONDS, "autoPause": False, "allowInternetAccess": False}
        trial = server.call("POST", "/sandboxes-cold", body)
        with contextlib.suppress(Refusal):
            server.call("DELETE", route("/sandboxes/{}", trial["sandboxID"]))
        return f"Pulled {image}"

    images = list(dict.fromkeys(images))
    if failures := for_each("Pulling", images, pull, jobs):
        raise AenvError(f"{failures} of {len(images)} images failed; a second run tries only those")
