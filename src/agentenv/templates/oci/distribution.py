"""HTTP to one repository of one registry: authentication, redirects and retries."""

import asyncio
import contextlib
import json
import random
import re
import urllib.request
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import aiohttp
from yarl import URL

from agentenv.errors import ImageError, ImageNotFound, RegistryUnreachable
from agentenv.templates.oci.logins import TOKEN, Login

T = TypeVar("T")

_ATTEMPTS = 5
_FIRST_DELAY_SECONDS = 0.25
_LONGEST_DELAY_SECONDS = 60
_MOST_REDIRECTS = 10
_LARGEST_ANSWER = 1 << 20


class _Busy(Exception):
    def __init__(self, text: str, seconds: str) -> None:
        super().__init__(text)
        self.seconds = int(seconds) if seconds.isdecimal() and len(seconds) < 10 else 0


def new_session() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=30, sock_read=120),
        # A blob's digest is of its bytes as they are stored.
        auto_decompress=False,
        headers={"Accept-Encoding": "identity", "User-Agent": "agentenv"},
        cookie_jar=aiohttp.DummyCookieJar(),
        read_bufsize=1 << 20,
    )


async def read_up_to(response: aiohttp.ClientResponse, limit: int) -> bytes:
    data = b""
    while len(data) < limit and (piece := await response.content.read(limit - len(data))):
        data += piece
    return data


def _proxy_for(url: URL) -> str | None:
    is_local = url.host in ("localhost", "::1") or (url.host or "").startswith("127.")
    if is_local or urllib.request.proxy_bypass(url.host or ""):
        return None
    return urllib.request.getproxies().get(url.scheme)


class Endpoint:
    def __init__(
        self,
        session: aiohttp.ClientSession,
        origins: list[URL],
        repository: str,
        find_login: Callable[[], Awaitable[Login | None]],
    ) -> None:
        """A second of `origins` is used if the first does not speak TLS."""
        self._session = session
        self._origins = origins
        self._repository = repository
        self._find_login = find_login
        self._login: Login | None = None
        self._authorization: str | None = None

    @property
    def _name(self) -> str:
        return self._origins[0].authority

    async def request(
        self,
        method: str,
        path: str | URL,
        consume: Callable[[aiohttp.ClientResponse], Awaitable[T]],
        headers: Mapping[str, str] | None = None,
        body: Path | bytes | None = None,
    ) -> T:
        """`consume` gets a successful response, and gets another if the connection breaks."""
        attempt = 0
        while True:
            delay = _FIRST_DELAY_SECONDS * 2**attempt * random.uniform(1, 1.5)
            try:
                return await self._attempt(method, path, consume, headers or {}, body)
            except aiohttp.ClientSSLError as error:
                if len(self._origins) == 1:
                    raise RegistryUnreachable(
                        f"TLS to {self._name} failed ({error.os_error}); for plain HTTP, add it to"
                        " image.resolver.insecure_registries"
                    ) from None
                del self._origins[0]
                continue
            except _Busy as error:
                cause, delay = str(error), max(delay, error.seconds)
            except aiohttp.ClientPayloadError:
                cause = "its answer is cut short"
            except (aiohttp.ClientError, TimeoutError) as error:
                cause = str(error)[:300] or "it did not answer in time"
            if (attempt := attempt + 1) == _ATTEMPTS or delay > _LONGEST_DELAY_SECONDS:
                raise RegistryUnreachable(f"the registry {self._name} failed: {cause}")
            await asyncio.sleep(delay)

    async def _attempt(
        self,
        method: str,
        path: str | URL,
        consume: Callable[[aiohttp.ClientResponse], Awaitable[T]],
        headers: Mapping[str, str],
        body: Path | bytes | None,
    ) -> T:
        origin, has_logged_in = self._origins[0], False
        url = path if isinstance(path, URL) else origin / "v2" / self._repository / path
        for _ in range(_MOST_REDIRECTS):
            # Credentials never follow a redirect to another host.
            is_home = url.origin() == origin.origin()
            own = {"Authorization": self._authorization} if is_home and self._authorization else {}
            with contextlib.ExitStack() as stack:
                data = stack.enter_context(body.open("rb")) if isinstance(body, Path) else body
                async with self._send(method, url, headers={**headers, **own}, data=data) as reply:
                    if reply.status in (301, 302, 303, 307, 308):
                        url = location_of(reply)
                    elif reply.status == 401 and is_home and not has_logged_in:
                        await self._log_in(reply.headers.get("WWW-Authenticate", ""))
                        has_logged_in = True
                    else:
                        await self._check(reply)
                        return await consume(reply)
        raise RegistryUnreachable(f"the registry {self._name} redirects without end")

    @contextlib.asynccontextmanager
    async def _send(
        self, method: str, url: URL, **options: Any
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        async with self._session.request(
            method, url, proxy=_proxy_for(url), allow_redirects=False, **options
        ) as response:
            yield response

    async def _check(self, response: aiohttp.ClientResponse) -> None:
        if response.status < 300:
            return
        said = await read_up_to(response, _LARGEST_ANSWER)
        with contextlib.suppress(ValueError, LookupError, TypeError):
            said = str(json.loads(said)["errors"][0]["message"]).encode()
        answer = f"{response.status} {said[:200].decode(errors='replace').strip()!r}"
        if response.status in (408, 429) or response.status >= 500:
            raise _Busy(answer, response.headers.get("Retry-After", ""))
        if response.status == 404:
            raise ImageNotFound(f"it was not found in {self._name} ({answer})")
        if response.status in (401, 403) and self._login:
            user = self._login.username[:100]
            raise ImageError(f"{self._name} refused the credentials of {user!r} ({answer})")
        if response.status in (401, 403):
            raise ImageNotFound(
                f"it was not found in {self._name}, or needs credentials ({answer})"
            )
        raise ImageError(f"{self._name} answered {answer}")

    async def _log_in(self, challenge: str) -> None:
        login = self._login = await self._find_login()
        if not challenge.lower().startswith("bearer"):
            self._authorization = login.header if login else None
            return
        pairs = re.findall(r'(\w+)=(?:"([^"]*)"|([^\s,]*))', challenge)
        asked = {key.lower(): quoted or bare for key, quoted, bare in pairs}
        realm = _web_url(asked.get("realm", ""), self._origins[0])
        query = {"scope": asked.get("scope", f"repository:{self._repository}:pull")}
        query |= {"service": asked["service"]} if "service" in asked else {}
        if login and login.username == TOKEN:
            grant = {"grant_type": "refresh_token", "refresh_token": login.secret}
            asking = self._send("POST", realm, data=query | grant | {"client_id": "agentenv"})
        else:
            headers = {"Authorization": login.header} if login else {}
            asking = self._send("GET", realm.update_query(query), headers=headers)
        async with asking as response:
            await self._check(response)
            text = await read_up_to(response, _LARGEST_ANSWER)
        with contextlib.suppress(ValueError, AttributeError, TypeError):
            answer = json.loads(text)
            if re.fullmatch("[!-~]+", token := answer.get("token") or answer.get("access_token")):
                self._authorization = f"Bearer {token}"
                return
        raise RegistryUnreachable(f"the token service of {self._name} gave no token")


def _web_url(text: str, base: URL) -> URL:
    """From TLS, only to TLS."""
    with contextlib.suppress(ValueError):
        url = base.join(URL(text, encoded=True))
        if text and url.scheme in ("https", base.scheme) and url.host and not url.user:
            return url
    raise RegistryUnreachable(f"{base.authority} points to {text[:200]!r}, which is not allowed")


def location_of(response: aiohttp.ClientResponse) -> URL:
    return _web_url(response.headers.get("Location", ""), response.url)
