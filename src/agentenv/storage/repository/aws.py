"""Finds a bucket's endpoint, region and credentials, as AWS's own command line would."""

import asyncio
import codecs
import contextlib
import os
import tempfile
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import aiohttp
from botocore.configprovider import ConfiguredEndpointProvider
from botocore.credentials import Credentials, ProcessProvider
from botocore.exceptions import BotoCoreError, ClientError
from botocore.session import Session

from agentenv.config.storage import OssSettings
from agentenv.errors import ConfigError, RepositoryAccessDenied, RepositoryUnreachable

# obstore asks again five minutes before the end. botocore renews well before either.
_CREDENTIALS_LIFETIME = timedelta(minutes=6)
_REGION_SECONDS = 10
_FILES = "config_file", "credentials_file"


class BucketAccess:
    """How to reach one bucket. The settings come first, then variables, then the AWS profile."""

    def __init__(self, settings: OssSettings) -> None:
        self._settings = settings
        self._credentials: Credentials | None = None
        self._session = session = Session()
        self._directory = tempfile.TemporaryDirectory(prefix="aenv-aws-")
        for name in _FILES:
            self._drop_byte_order_mark(name)
        try:
            profile = session.get_scoped_config()
            found = ConfiguredEndpointProvider(session.full_config, profile, "s3").provide()
            usual_region = os.environ.get("AWS_REGION") or session.get_config_variable("region")
        except BotoCoreError as error:
            raise ConfigError(f"cannot read the AWS profile: {error}") from None
        self._endpoint: str = settings.endpoint or found or ""
        self._usual_region: str | None = usual_region

    def _drop_byte_order_mark(self, name: str) -> None:
        """Have botocore read a copy of a file that it would refuse as Notepad has saved it."""
        with contextlib.suppress(OSError):
            content = Path(self._session.get_config_variable(name)).expanduser().read_bytes()
            if content.startswith(codecs.BOM_UTF8):
                copy = Path(self._directory.name, name)
                copy.write_bytes(content.removeprefix(codecs.BOM_UTF8))
                self._session.set_config_variable(name, str(copy))

    @property
    def is_plain_http(self) -> bool:
        """Whether the endpoint speaks no TLS."""
        return self._endpoint.startswith("http:")

    @property
    def _is_hosted(self) -> bool:
        """Whether the bucket's name goes in the host's name, and not in the path."""
        if self._settings.addressing_style != "auto":
            return self._settings.addressing_style == "virtual"
        if self._endpoint:
            return (urlsplit(self._endpoint).hostname or "").endswith(".aliyuncs.com")
        # AWS's certificate covers only one level of names.
        return "." not in self._settings.bucket

    def _url_in(self, region: str) -> str:
        """Return the endpoint as obstore takes it: with the bucket, if that is in the host."""
        suffix = "amazonaws.com.cn" if region.startswith("cn-") else "amazonaws.com"
        url = urlsplit(self._endpoint or f"https://s3.{region}.{suffix}")
        host = f"{self._settings.bucket}.{url.netloc}" if self._is_hosted else url.netloc
        return url._replace(netloc=host).geturl().rstrip("/")

    async def _region(self) -> str:
        """Return the bucket's region. A profile's is only where its user usually works."""
        region = self._settings.region or self._usual_region or "us-east-1"
        if self._settings.region or (self._endpoint and self._usual_region):
            return region
        url = self._url_in(region) + ("/" if self._is_hosted else f"/{self._settings.bucket}")
        timeout = aiohttp.ClientTimeout(_REGION_SECONDS)
        try:
            async with (
                aiohttp.ClientSession(timeout=timeout, trust_env=True) as session,
                session.head(url, allow_redirects=False) as response,
            ):
                # S3 says so also when it refuses the request.
                found = response.headers.get("x-amz-bucket-region", "")
                if not found and response.status >= 500:
                    response.raise_for_status()
        except (aiohttp.ClientError, TimeoutError) as error:
            cause = str(error) or "it is slow"
            raise RepositoryUnreachable(f"the repository at {url} failed: {cause}") from None
        return found if found.replace("-", "").isalnum() else region

    def _find_credentials(self) -> Credentials | None:
        command = self._settings.credential_process
        if not command:
            return self._session.get_credentials()
        config = {"profiles": {"own": {"credential_process": command}}}
        return ProcessProvider("own", lambda: config).load()

    def _current_credentials(self) -> dict[str, Any]:
        """Find, assume or renew the credentials. It blocks."""
        settings = self._settings
        keys = settings.access_key_id, settings.access_key_secret, settings.security_token
        if not settings.access_key_id:
            try:
                self._credentials = self._credentials or self._find_credentials()
                if not self._credentials:
                    raise ValueError("there are none in the settings, variables or profile")
                keys = tuple(self._credentials.get_frozen_credentials())[:3]
            except (BotoCoreError, ClientError, OSError, ValueError, RuntimeError) as error:
                source = "credential_process" if settings.credential_process else "AWS"
                raise RepositoryAccessDenied(f"no credentials from {source}: {error}") from None
        names = "access_key_id", "secret_access_key", "token"
        expiry = datetime.now(UTC) + _CREDENTIALS_LIFETIME
        return dict(zip(names, keys, strict=True), expires_at=expiry)

    async def _provide(self) -> dict[str, Any]:
        return await asyncio.to_thread(self._current_credentials)

    async def options(self) -> dict[str, Any]:
        """Return obstore's options for the bucket. They win over what it reads of the variables."""
        region = await self._region()
        await self._provide()
        return {
            "region": region,
            "endpoint": self._url_in(region),
            "aws_endpoint_url_s3": self._url_in(region),
            "virtual_hosted_style_request": self._is_hosted,
            "credential_provider": self._provide,
        }
