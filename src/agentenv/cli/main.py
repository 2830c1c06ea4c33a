"""The commands and their flags. Each imports what it needs, so that `--help` is quick."""

import atexit
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from agentenv.bench.parts import Part
from agentenv.errors import AenvError

app = typer.Typer(
    help="MicroVM sandboxes for agentic reinforcement learning, behind E2B's API.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

Config = Annotated[
    Path | None, typer.Option(help="A TOML file of settings. Default: $AENV_CONFIG_PATH.")
]


@app.command()
def serve(config: Config = None) -> None:
    """Run the server, setting it up first if need be."""
    from agentenv.cli import serving

    serving.serve(config)


@app.command()
def setup(config: Config = None) -> None:
    """Fetch the guest kernel and build the base template."""
    from agentenv.cli import serving

    serving.setup(config)


@app.command()
def doctor(config: Config = None) -> None:
    """Say what this host has, what will be used, and how to fix what is missing."""
    from agentenv.cli import doctor

    raise typer.Exit(0 if doctor.report(config) else 1)


@app.command()
def bench(
    config: Config = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")] = False,
    rounds: Annotated[int, typer.Option(min=1, help="Samples of each quick operation.")] = 20,
    heavy_rounds: Annotated[int, typer.Option(min=1, help="Samples of each slow one.")] = 3,
    scale: Annotated[
        float, typer.Option(min=0.01, max=1, help="Shrinks the workloads, for a quick try.")
    ] = 1,
    only: Annotated[list[Part] | None, typer.Option(help="A part to run. Default: all.")] = None,
    plot: Annotated[Path | None, typer.Option(help="An SVG file to draw the times in.")] = None,
) -> None:
    """Measure a server of its own beside the stock VMM."""
    from agentenv.bench.run import Plan
    from agentenv.cli import benchmark

    plan = Plan(rounds, heavy_rounds, scale, tuple(only or Part))
    benchmark.run(config, plan, as_json=as_json, plot=plot)


@app.command()
def gc(
    config: Config = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list what would go.")] = False,
    forget_node: Annotated[
        list[str] | None, typer.Option(help="The ID of a node that will never come back.")
    ] = None,
) -> None:
    """Delete from the repository what nothing needs. Nodes may go on using it."""
    from agentenv.cli import repository

    repository.collect(config, forget_node or [], dry_run=dry_run)


@app.command()
def verify(config: Config = None) -> None:
    """Check every manifest and chunk in the repository."""
    from agentenv.cli import repository

    raise typer.Exit(0 if repository.check(config) else 1)


@app.command("import")
def import_image(
    source: Annotated[Path, typer.Argument(help="An OCI layout, or a `docker save` archive.")],
    name: Annotated[str, typer.Argument(help="What to call it, such as task:v1.")],
    ref: Annotated[str | None, typer.Option(help="Which image, if it holds several.")] = None,
) -> None:
    """Upload a local image to the server at $E2B_API_URL, and make it a template."""
    from agentenv.cli import images

    images.upload(source, name, ref)


@app.command()
def export(
    snapshot: Annotated[str, typer.Argument(help="A snapshot or a template.")],
    to: Annotated[str | None, typer.Option(help="An image's name in a registry.")] = None,
    output: Annotated[Path | None, typer.Option(help="An archive to write.")] = None,
) -> None:
    """Turn a snapshot's disk into an ordinary OCI image."""
    from agentenv.cli import images

    images.export(snapshot, to, output)


@app.command()
def build_interpreter(
    package: Annotated[
        list[str] | None,
        typer.Option(help="What to install beside ipykernel. Default: a set for data analysis."),
    ] = None,
    index_url: Annotated[str | None, typer.Option(help="A package index for pip.")] = None,
    memory_mb: Annotated[int, typer.Option(help="The template's memory.")] = 1024,
) -> None:
    """Build the template for E2B's code interpreter, on the server at $E2B_API_URL."""
    from agentenv.cli import interpreter

    interpreter.build(package or interpreter.PACKAGES, index_url, memory_mb)


def _run() -> int:
    from agentenv.logs import configure_logging

    try:
        configure_logging()
        app(prog_name="aenv")
    except AenvError as error:
        print(f"aenv: {error}", file=sys.stderr)
        return 1
    except SystemExit as ending:
        if not isinstance(ending.code, int | None):
            print(ending.code, file=sys.stderr)
            return 1
        return ending.code or 0
    return 0


def main() -> None:
    status = 1

    # Registered first, it runs last, in place of the interpreter's teardown. A thread of the S3 or
    # the peers' library may still be handing over a result, and would abort the process there.
    @atexit.register
    def leave() -> None:
        for stream in filter(None, (sys.stdout, sys.stderr)):
            stream.flush()
        os._exit(status)

    status = _run()
    sys.exit(status)
