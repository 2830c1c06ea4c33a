"""Errors and help are in the user's words: no regular expression, and no name from the code."""

import json
import re
import shlex

import click
import httpx
import pytest
from pydantic import ValidationError

from agentenv.cli.commands.images import snapshot_image
from agentenv.cli.main import aenv
from agentenv.config import setting_names
from agentenv.config.loading import load_settings
from agentenv.config.validation import UNEXPLAINED, first_problem
from agentenv.errors import ConfigError, InvalidRequest
from agentenv.server.envd.process import SignalRequest
from agentenv.server.envd.setup import SetupRequest
from agentenv.server.http.bodies import parse
from agentenv.storage.snapshots.manifest import Manifest

INTERNAL = re.compile(
    r"\^|\\[dwS]|\]\*|\]\+|\]\{|function-|constrained-|\b(list|dict|literal)\[|\[key\]|pydantic"
    r"|\.(str|int)\b|[Ii]nput should|Value error|<class|\b[A-Z][a-z]+([A-Z][a-z]+)+\b|"
    + UNEXPLAINED
)
# These look like classes' names, but are products or the fields of Docker's image configuration.
USERS_WORDS = re.compile(r"AgentENV|PostgreSQL|(description|config)\.[\w.]+")
MAIN_COMMANDS = {
    *("start", "list", "exec", "run", "fork", "rewind", "delete", "upload", "download", "build"),
    *("pull", "grade", "diff", "clean", "serve", "docker", "snapshot create", "group create"),
}


def is_plain(message):
    return not INTERNAL.search(USERS_WORDS.sub("", message))


def bad_values(schema, definitions):
    """Yield values that break each of a JSON schema's rules, at any depth."""
    if "$ref" in schema:
        schema = definitions[schema["$ref"].rpartition("/")[2]]
    for choice in schema.get("anyOf", ()):
        yield from bad_values(choice, definitions)
    kind = schema.get("type")
    if kind not in (None, "null"):
        yield 1.5 if kind != "number" else "x"
    if "enum" in schema or "format" in schema:
        yield "?"
    if "pattern" in schema:
        yield '\0 "'
    for rule, step in (("minimum", -1), ("exclusiveMinimum", 0), ("maximum", 1)):
        if rule in schema:
            yield int(schema[rule]) + step
    if schema.get("minLength"):
        yield ""
    if schema.get("maxLength", 1 << 20) < 1 << 20:
        yield "/" + "x" * schema["maxLength"]
    if schema.get("minItems"):
        yield []
    if "maxItems" in schema:
        yield ["x"] * (schema["maxItems"] + 1)
    if "items" in schema:
        yield from ([each] for each in bad_values(schema["items"], definitions))
    if isinstance(values := schema.get("additionalProperties"), dict):
        yield {"\0": "x"}
        yield from ({"a": each} for each in bad_values(values, definitions))
    for name, field in schema.get("properties", {}).items():
        yield from ({name: each} for each in bad_values(field, definitions))


def bad_requests(description):
    """Yield a request for each way to break a route's body or its query."""
    definitions = description["components"]["schemas"]
    seen = set()
    for template, methods in description["paths"].items():
        path = re.sub(r"\{\w+\}", "missing", template)
        for method, route in methods.items():
            body = route.get("requestBody", {}).get("content", {}).get("application/json")
            if body and json.dumps(body) not in seen:
                seen.add(json.dumps(body))
                for value in bad_values(body["schema"], definitions):
                    yield method, path, {"json": value}
            for each in route.get("parameters", ()):
                if each["in"] == "query" and json.dumps(each) not in seen:
                    seen.add(json.dumps(each))
                    for value in bad_values(each["schema"], definitions):
                        # In a query, a number is good text.
                        if value not in (1.5, [1.5]) or "string" not in json.dumps(each):
                            yield method, path, {"params": {each["name"]: value}}


def test_no_bad_field_of_the_api_gets_a_pattern_or_an_internal_name(fake):
    messages = set()
    headers = {"X-API-Key": fake.key}
    with httpx.Client(base_url=fake.url, headers=headers, timeout=300, trust_env=False) as http:
        for method, path, arguments in bad_requests(http.get("/openapi.json").json()):
            response = http.request(method, path, **arguments)
            assert response.status_code != 500, (method, path, arguments)
            if response.is_error:
                messages.add(response.json()["message"])
    assert len(messages) > 200
    assert sorted(each for each in messages if not is_plain(each)) == []


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        ("/v2/sandboxes", {"timeout": -1}, "timeout must be at least 0"),
        ("/v2/sandboxes", [], "the body must be an object, in braces"),
        ("/sandboxes/x/timeout", {}, "timeout is required"),
        (
            "/v2/sandboxes",
            {"volumeMounts": [{"name": "a", "path": "data"}]},
            "volumeMounts.0.path must be an absolute path other than /, as in /mnt/data",
        ),
        (
            "/sandboxes/x/run",
            {"command": 1},
            'command must be a script, as in "ls -l", or a list of strings, as in ["ls", "-l"]',
        ),
        ("/sandboxes/x/run", {"command": ["\0"]}, "command cannot hold a NUL character"),
    ],
)
def test_a_refusal_names_the_field_and_the_rule(fake, path, body, message):
    assert fake.request("POST", path, json=body).json() == {"code": 400, "message": message}


@pytest.mark.parametrize("model", [SetupRequest, SignalRequest])
def test_no_bad_field_for_a_guest_gets_a_pattern_or_an_internal_name(model):
    schema = model.model_json_schema()
    for value in bad_values(schema, schema.get("$defs")):
        with pytest.raises(InvalidRequest) as refusal:
            parse(model, json.dumps(value).encode())
        assert is_plain(str(refusal.value)), refusal.value


def test_a_damaged_document_is_described_in_one_plain_line():
    with pytest.raises(ValidationError) as refusal:
        Manifest.model_validate_json("{}")
    assert re.fullmatch(r"\w+ is required", first_problem(refusal.value))


def test_no_bad_setting_gets_a_pattern_or_an_internal_name(tmp_path):
    path, messages = tmp_path / "config.toml", set()
    for name in setting_names():
        for value in ('"? ?"', '""', "-1", "1.5", "1e30", "true", "[]", "[1]"):
            path.write_text(f"{name} = {value}")
            try:
                load_settings(path, {"AENV_HOME_PATH": str(tmp_path)})
            except ConfigError as error:
                messages.add(str(error).replace(str(path), "FILE"))
    assert len(messages) > 200
    assert sorted(each for each in messages if not is_plain(each)) == []


def commands(group=aenv, prefix=""):
    context = click.Context(group)
    for name in group.list_commands(context):
        command = group.get_command(context, name)
        yield prefix + name, command
        if isinstance(command, click.Group):
            yield from commands(command, f"{prefix}{name} ")


def test_every_command_and_option_has_help_in_sentences():
    unexplained = []
    for name, command in [*commands(), ("aenv-snapshot-image", snapshot_image)]:
        texts = {name: command.get_short_help_str(200)}
        for each in command.params:
            if isinstance(each, click.Option) and not each.hidden:
                texts[f"{name} {each.opts[0]}"] = each.help or ""
        unexplained += [
            where for where, text in texts.items() if not re.fullmatch(r"[A-Z]\S* \S+.*\.", text)
        ]
    assert unexplained == []


def test_the_main_commands_have_examples_that_parse(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "task").mkdir()
    for name in ("images.txt", "app.tar"):
        (tmp_path / name).touch()
    with_examples = set()
    for name, command in commands():
        for example in re.findall(r"^ +aenv (.*)", command.help.partition("\b")[2], re.M):
            with_examples.add(name)
            words = shlex.split(example)[len(name.split()) :]
            # A command keeps the first names of --help that it is given, for later tests too.
            command.make_context(name, words, help_option_names=["-h", "--help"]).close()
    assert with_examples >= MAIN_COMMANDS
