"""Writes docs/commands.md and docs/routes.md from the code. Run it with .venv/bin/python."""

import inspect
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from agentenv.cli.main import aenv
from agentenv.server.control.app import openapi

DOCS = Path(__file__).parents[1] / "docs"

_NOTICE = "<!-- scripts/generate_reference.py writes this page. Change the code, and run that. -->"
_WIDTH = 100

Schema = dict[str, Any]


def _command_sections(command: click.Command, context: click.Context) -> Iterator[str]:
    yield f"## {context.command_path}\n\n```text\n{command.get_help(context)}\n```"
    if isinstance(command, click.Group):
        for name in command.list_commands(context):
            child = command.get_command(context, name)
            if child and not child.hidden:
                yield from _command_sections(child, child.context_class(child, context, name))


def commands_page() -> str:
    """Return the page that has the help of every command."""
    context = click.Context(
        aenv, info_name="aenv", help_option_names=["-h", "--help"], terminal_width=_WIDTH
    )
    introduction = (
        "This is what `--help` prints for each command. [The command line](cli.md) has the rules"
        " that they share, with examples."
    )
    parts = ["# Commands", _NOTICE, introduction, *_command_sections(aenv, context)]
    return "\n\n".join(parts) + "\n"


def _type_of(schema: Schema, used: set[str]) -> str:
    """Describe a schema in a few words, and add the names of the objects in it to `used`."""
    if "$ref" in schema:
        name = schema["$ref"].rpartition("/")[2]
        used.add(name)
        return f"[{name}](#{name.lower()})"
    if "anyOf" in schema:
        return " or ".join(_type_of(option, used) for option in schema["anyOf"])
    if "enum" in schema or "const" in schema:
        return " or ".join(f"`{value}`" for value in schema.get("enum") or [schema["const"]])
    if schema.get("type") == "array":
        return f"list of {_type_of(schema.get('items', {}), used)}"
    if isinstance(values := schema.get("additionalProperties"), dict):
        return f"map to {_type_of(values, used)}"
    return str(schema.get("type", "any"))


def _requirement(schema: Schema, is_required: bool) -> str:
    default = schema.get("default")
    has_default = default not in (None, "") and not isinstance(default, dict | list)
    shown = str(default).lower() if isinstance(default, bool) else default
    return "required" if is_required else f"default `{shown}`" if has_default else ""


def _parameter(parameter: Schema, used: set[str]) -> str:
    schema, mark = parameter["schema"], "?" if parameter["in"] == "query" else ""
    kind = _type_of(schema, used).removesuffix(" or null")
    facts = filter(None, [kind, _requirement(schema, parameter["required"])])
    return f"`{mark}{parameter['name']}`: {', '.join(facts)}"


def _content_type(described: Schema, used: set[str]) -> str:
    for media_type, content in described.get("content", {}).items():
        is_json = media_type == "application/json"
        return _type_of(content["schema"], used) if is_json else f"`{media_type}`"
    return ""


def _route_row(method: str, path: str, operation: Schema, used: set[str]) -> str:
    given = [each for each in operation.get("parameters", []) if each["in"] != "path"]
    takes = [_parameter(each, used) for each in given]
    takes += filter(None, [_content_type(operation.get("requestBody", {}), used)])
    answers = [
        f"{status} {_content_type(response, used)}".strip()
        for status, response in operation["responses"].items()
        if status.startswith("2")
    ]
    does = " ".join(operation.get("description", "").split())
    return f"| `{method.upper()} {path}` | {does} | {'<br>'.join(takes)} | {'; '.join(answers)} |"


def _object_section(name: str, schema: Schema, used: set[str]) -> str:
    parts = [f"### {name}", inspect.cleandoc(schema.get("description", ""))]
    if "properties" not in schema:
        return "\n\n".join([*filter(None, parts), f"It is {_type_of(schema, used)}."])
    required = schema.get("required", ())
    rows = [
        f"| `{key}` | {_type_of(own, used)} | {_requirement(own, key in required)} |"
        for key, own in schema["properties"].items()
    ]
    table = "\n".join(["| Field | Type | |", "|---|---|---|", *rows])
    return "\n\n".join([*filter(None, parts), table])


def routes_page() -> str:
    """Return the page that has every route of the control plane, and the objects that they use."""
    document, used = openapi(), {"ErrorBody"}
    rows = defaultdict[str, list[str]](list)
    for path, operations in document["paths"].items():
        area = next(part for part in path.split("/") if part not in ("", "v2", "v3"))
        rows[area] += [_route_row(method, path, own, used) for method, own in operations.items()]
    head = "| Route | Does | Takes | Answers |\n|---|---|---|---|"
    routes = ["\n".join([f"## /{area}\n", head, *rows[area]]) for area in sorted(rows)]
    objects: dict[str, str] = {}
    while left := used - objects.keys():
        for name in left:
            objects[name] = _object_section(name, document["components"]["schemas"][name], used)
    introduction = (
        "These are the routes of the control plane, which `/openapi.json` also describes. Send the"
        " API key in the header `X-API-Key`. An error has a status of 400 or more, and an"
        " [ErrorBody](#errorbody). [The API](api.md) explains the rules, with examples."
    )
    parts = ["# HTTP routes", _NOTICE, introduction, *routes, "## Objects"]
    return "\n\n".join([*parts, *(objects[name] for name in sorted(objects))]) + "\n"


PAGES = {"commands.md": commands_page, "routes.md": routes_page}

if __name__ == "__main__":
    for file_name, make_page in PAGES.items():
        (DOCS / file_name).write_text(make_page(), encoding="utf-8")
