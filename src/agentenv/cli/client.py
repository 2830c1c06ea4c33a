"""Talks to a server as any client does."""

import contextlib
import json
import os
import urllib.error
import urllib.request
from collections.abc import Iterator
from http.client import HTTPException, HTTPResponse
from typing import IO

from agentenv.errors import AenvError


@contextlib.contextmanager
def request(method: str, path: str, body: IO[bytes] | bytes) -> Iterator[HTTPResponse]:
    url, key = os.environ.get("E2B_API_URL"), os.environ.get("E2B_API_KEY")
    if not url or not key:
        raise AenvError("set E2B_API_URL and E2B_API_KEY, as `aenv serve` prints them")
    try:
        asking = urllib.request.Request(url + path, body, {"X-API-Key": key}, method=method)
        with urllib.request.urlopen(asking) as response:
            yield response
    except urllib.error.HTTPError as error:
        said = error.read().decode(errors="replace")
        with contextlib.suppress(ValueError, KeyError, TypeError):
            said = json.loads(said)["message"]
        raise AenvError(said) from None
    except (urllib.error.URLError, HTTPException, ConnectionError, ValueError) as error:
        raise AenvError(f"the request to {url} failed: {error}") from None
