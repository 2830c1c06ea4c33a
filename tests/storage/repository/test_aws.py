"""AWS's regions, profiles and endpoints, against a stand-in that answers as S3 and STS document."""

import contextlib
import http.server
import re
import threading
from urllib.parse import urlsplit

import pytest

from agentenv.config.storage import OssSettings
from agentenv.errors import ConfigError, RepositoryAccessDenied
from agentenv.storage.repository.aws import BucketAccess
from agentenv.storage.repository.s3 import Bucket

REGION = "eu-west-2"
ROLE = """<AssumeRoleResponse><AssumeRoleResult><Credentials>
<AccessKeyId>ROLE</AccessKeyId><SecretAccessKey>s</SecretAccessKey><SessionToken>t</SessionToken>
<Expiration>2999-01-01T00:00:00Z</Expiration></Credentials></AssumeRoleResult></AssumeRoleResponse>"""


class Handler(http.server.BaseHTTPRequestHandler):
    def answer(self):
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        signed = re.search(r"Credential=(\w+)/\d+/([\w-]+)", self.headers["Authorization"] or "")
        status, text = 200, ""
        if b"Action=AssumeRole" in body:
            text = ROLE
        elif not signed or signed[2] != REGION:
            status = 301
        else:
            self.server.writes.append((signed[1], self.headers["Host"], urlsplit(self.path).path))
        self.send_response(status)
        self.send_header("x-amz-bucket-region", REGION)
        self.send_header("ETag", "1")
        self.send_header("Content-Length", len(text))
        self.end_headers()
        self.wfile.write(text.encode())

    do_HEAD = do_PUT = do_POST = answer

    def log_message(self, *_):
        pass


@pytest.fixture
def aws(tmp_path, monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        server.host, server.writes = f"127.0.0.1:{server.server_port}", []
        server.url, server.config = f"http://{server.host}", tmp_path / "config"
        keys = "aws_access_key_id = USER\naws_secret_access_key = s"
        (tmp_path / "credentials").write_text(f"[default]\n{keys}\n", encoding="utf-8-sig")
        monkeypatch.setenv("AWS_CONFIG_FILE", str(server.config))
        monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        with contextlib.ExitStack() as stack:
            stack.callback(server.shutdown)
            yield server


async def write(**settings):
    await Bucket(OssSettings(bucket="rl", **settings)).write("x", b"")


async def test_a_buckets_region_is_found_and_a_wrong_one_is_refused(aws):
    await write(endpoint=aws.url)
    assert aws.writes == [("USER", aws.host, "/rl/x")]
    with pytest.raises(RepositoryAccessDenied, match="in another region"):
        await write(endpoint=aws.url, region="us-east-1")


async def test_a_profile_gives_its_role_and_its_endpoint(aws, monkeypatch):
    role = "role_arn = arn:aws:iam::123456789012:role/rl\nsource_profile = default"
    aws.config.write_text(f"[profile rl]\n{role}\nendpoint_url = {aws.url}\nregion = {REGION}\n")
    monkeypatch.setenv("AWS_PROFILE", "rl")
    await write()
    assert aws.writes == [("ROLE", aws.host, "/rl/x")]
    monkeypatch.setenv("AWS_PROFILE", "mistyped")
    with pytest.raises(ConfigError, match="mistyped"):
        await write()


async def test_the_variable_for_s3_names_an_endpoint_and_the_settings_win(aws, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", aws.url)
    await write()
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", "http://127.0.0.1:1")
    await write(endpoint=aws.url)
    assert aws.writes == [("USER", aws.host, "/rl/x")] * 2


@pytest.mark.parametrize(("bucket", "host"), [("rl", "rl.s3"), ("rl.example", "s3")])
async def test_a_name_with_a_dot_stays_out_of_the_host(aws, bucket, host):
    options = await BucketAccess(OssSettings(bucket=bucket, region=REGION)).options()
    assert options["endpoint"] == f"https://{host}.{REGION}.amazonaws.com"
