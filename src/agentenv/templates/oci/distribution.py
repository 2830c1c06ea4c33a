"""HTTP to one repository of a registry: authentication, addresses, redirects and retries."""

import asyncio
import contextlib
import json
import random
import re
import socket
import urllib.request
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from ipaddress import IPv6Address, ip_address
from pathlib import Path
from typing import Any, TypeVar

import aiohttp
from yarl import URL

from agentenv.errors import ImageError, ImageNotFound, RegistryUnreachable
from agentenv.templates.oci.logins import TOKEN, DockerConfig, Login

T = TypeVar("T")
Consumer = Callable[[aiohttp.ClientResponse], Awaitable[T]]

_ATTEMPTS = 5
_FIRST_DELAY_SECONDS = 0.25
_MAX_DELAY_SECONDS = 60
_MAX_REDIRECTS = 10
_MAX_RESPONSE_BYTES = 1 << 20


class _RetryLater(Exception):
    """An answer that asks to be tried again, perhaps after some seconds."""

    def __init__(self, text: str, seconds: str) -> None:
        super().__init__(text)
        self.seconds = int(seconds) if seconds.isdecimal() and len(seconds) < 10 else 0


async def read_up_to(response: aiohttp.ClientResponse, limit: int) -> bytes:
    """Read `limit` bytes of a body, or fewer at its end."""
    try:
        return await response.content.readexactly(limit)
    except asyncio.IncompleteReadError as error:
        return error.partial


def _proxy_for(url: URL) -> str | None:
    is_local = url.host in ("localhost", "::1") or (url.host or "").startswith("127.")
    if is_local or urllib.request.proxy_bypass(url.host or ""):
        return None
    return urllib.request.getproxies().get(url.scheme)


def _is_public(text: str) -> bool:
    address = ip_address(text)
    mapped = address.ipv4_mapped if isinstance(address, IPv6Address) else None
    return (mapped or address).is_global


def _public_socket(place: aiohttp.AddrInfoType) -> socket.socket:
    """Make a connection's socket. A name that was public a moment ago may be private by now."""
    family, kind, protocol, _, address = place
    if not _is_public(address[0]):
        raise PermissionError("its address is private")
    return socket.socket(family, kind, protocol)


class Sessions:
    """The connections to all registries."""

    def __init__(self) -> None:
        self.anywhere = self._session(aiohttp.TCPConnector(limit=0))
        self.public = self._session(aiohttp.TCPConnector(limit=0, socket_factory=_public_socket))

    @staticmethod
    def _session(connector: aiohttp.TCPConnector) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            connector=connector,
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=30, sock_read=120),
            # A blob's digest is of its bytes as they are stored.
            auto_decompress=False,
            headers={"Accept-Encoding": "identity", "User-Agent": "agentenv"},
            cookie_jar=aiohttp.DummyCookieJar(),
            read_bufsize=1 << 20,
        )

    async def close(self) -> None:
        """Close all connections."""
        await self.anywhere.close()
        await self.public.close()


@dataclass(eq=False, repr=False)
class Endpoint:
    """One repository on one host, and the token for it."""

    sessions: Sessions
    host: str
    # Each ends in the path of the API, such as /v2. A second is used if the first speaks no TLS.
    origins: list[URL]
    repository: str
    # The server's logins, if the caller may use them. They count only where none is given.
    docker_config: DockerConfig | None
    given_login: Login | None = None
    # Whether the host, and all that it points to, must have public addresses.
    is_restricted: bool = False
    _public_hosts: set[str] = field(default_factory=set)
    _login: Login | None = None
    _why_no_login: str = ""
    _authorization: str | None = None

    @property
    def _name(self) -> str:
        return self.origins[0].authority

    async def request(
        self,
        method: str,
        path: str | URL,
        consume: Consumer[T],
        headers: Mapping[str, str] | Callable[[], Mapping[str, str]] = dict,
        body: Path | bytes | None = None,
    ) -> T:
        """Send a request, with retries, and return what `consume` makes of the response.

        `consume` gets only a successful response, and gets another if the connection breaks.
        `headers` can be a function, for those that differ from one attempt to the next.
        """
        attempt = 0
        while True:
            delay = _FIRST_DELAY_SECONDS * 2**attempt * random.uniform(1, 1.5)
            try:
                current = headers() if callable(headers) else headers
                return await self._attempt(method, path, consume, current, body)
            except aiohttp.ClientSSLError as error:
                if len(self.origins) == 1:
                    raise RegistryUnreachable(
                        f"TLS to {self._name} failed ({error.os_error}); for plain HTTP, add it to"
                        " image.resolver.insecure_registries"
                    ) from None
                del self.origins[0]
                continue
            except _RetryLater as error:
                cause = str(error)
                delay = max(delay, error.seconds)
            except aiohttp.ClientPayloadError:
                cause = "its answer is cut short"
            except (aiohttp.ClientError, TimeoutError) as error:
                cause = str(error)[:300] or "it did not answer in time"
            attempt += 1
            if attempt == _ATTEMPTS or delay > _MAX_DELAY_SECONDS:
                raise RegistryUnreachable(f"the registry {self._name} failed: {cause}")
            await asyncio.sleep(delay)

    async def _attempt(
        self,
        method: str,
        path: str | URL,
        consume: Consumer[T],
        headers: Mapping[str, str],
        body: Path | bytes | None,
    ) -> T:
        origin = self.origins[0]
        has_logged_in = False
        url = path if isinstance(path, URL) else origin / self.repository / path
        for _ in range(_MAX_REDIRECTS):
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
                    elif reply.status == 403 and own and not has_logged_in:
                        # ECR answers so once a password has expired. Without one, it asks anew.
                        self._authorization = None
                    else:
                        await self._check(reply)
                        return await consume(reply)
        raise RegistryUnreachable(f"the registry {self._name} redirects without end")

    @contextlib.asynccontextmanager
    async def _send(
        self, method: str, url: URL, **options: Any
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        proxy, session = _proxy_for(url), self.sessions.anywhere
        if self.is_restricted:
            await self._require_public(url.host or "")
            # The operator's proxy may itself have a private address.
            session = session if proxy else self.sessions.public
        sending = session.request(method, url, proxy=proxy, allow_redirects=False, **options)
        async with sending as response:
            yield response

    async def _require_public(self, host: str) -> None:
        if host in self._public_hosts:
            return
        # Behind a proxy, public names may have no address here.
        with contextlib.suppress(OSError, UnicodeError):
            places = await asyncio.get_running_loop().getaddrinfo(host, None)
            if not all(_is_public(str(place[4][0])) for place in places):
                raise ImageError(
                    f"{host} has a private address; the operator can open the registry to this key,"
                    " in image.resolver.shared_registries"
                )
        self._public_hosts.add(host)

    async def _check(self, response: aiohttp.ClientResponse) -> None:
        if response.status < 300:
            return
        message = await read_up_to(response, _MAX_RESPONSE_BYTES)
        with contextlib.suppress(ValueError, LookupError, TypeError):
            message = str(json.loads(message)["errors"][0]["message"]).encode()
        answer = f"{response.status} {message[:200].decode(errors='replace').strip()!r}"
        if response.status in (408, 429) or response.status >= 500:
            if response.status == 429 and not self._login:
                answer += f"; a login may raise the limit{self._why_no_login}"
            raise _RetryLater(answer, response.headers.get("Retry-After", ""))
        if response.status == 404:
            raise ImageNotFound(f"it was not found in {self._name} ({answer})")
        if response.status in (401, 403) and self._login:
            user = self._login.username[:100]
            raise ImageError(f"{self._name} refused the credentials of {user!r} ({answer})")
        if response.status in (401, 403):
            raise ImageNotFound(
                f"it was not found in {self._name}, or needs credentials ({answer})"
                + self._why_no_login
            )
        raise ImageError(f"{self._name} answered {answer}")

    async def _find_login(self) -> Login | None:
        if self.given_login:
            return await self.given_login.current(self.host)
        if not self.docker_config:
            self._why_no_login = "; the server's own logins are not shared with this key"
            return None
        self._why_no_login = f"; {self.docker_config.path} has no login for it"
        try:
            return await self.docker_config.login_for(self.host)
        except ImageError as error:
            # A public image needs none.
            self._why_no_login = f"; {error}"
            return None

    async def _log_in(self, challenge: str) -> None:
        login = self._login = await self._find_login()
        if not challenge.lower().startswith("bearer"):
            self._authorization = login.header if login else None
            return
        pairs = re.findall(r'(\w+)=(?:"([^"]*)"|([^\s,]*))', challenge)
        asked = {key.lower(): quoted or bare for key, quoted, bare in pairs}
        realm = _web_url(asked.get("realm", ""), self.origins[0])
        query = {"scope": asked.get("scope", f"repository:{self.repository}:pull")}
        query |= {"service": asked["service"]} if "service" in asked else {}
        if login and login.username == TOKEN:
            grant = {"grant_type": "refresh_token", "refresh_token": login.secret}
            asking = self._send("POST", realm, data=query | grant | {"client_id": "agentenv"})
        else:
            headers = {"Authorization": login.header} if login else {}
            asking = self._send("GET", realm.update_query(query), headers=headers)
        async with asking as response:
            await self._check(response)
            text = await read_up_to(response, _MAX_RESPONSE_BYTES)
        with contextlib.suppress(ValueError, AttributeError, TypeError):
            answer = json.loads(text)
            token = answer.get("token") or answer.get("access_token")
            if re.fullmatch("[!-~]+", token):
                self._authorization = f"Bearer {token}"
                return
        raise RegistryUnreachable(f"the token service of {self._name} gave no token")


def _web_url(text: str, base: URL) -> URL:
    """Resolve a URL that a registry has given. From TLS, it may lead only to TLS."""
    with contextlib.suppress(ValueError):
        url = base.join(URL(text, encoded=True))
        if text and url.scheme in ("https", base.scheme) and url.host and not url.user:
            return url
    raise RegistryUnreachable(f"{base.authority} points to {text[:200]!r}, which is not allowed")


def location_of(response: aiohttp.ClientResponse) -> URL:
    """Return the URL in a response's Location header, if it is safe to follow."""
    return _web_url(response.headers.get("Location", ""), response.url)
