"""The commands that run on the server's own host. Each imports what it needs when it runs."""

import os
import sys
from pathlib import Path
from typing import Any

import click
from agentenv_bench import Part
from click.core import ParameterSource

from agentenv.cli.options import POSITIVE
from agentenv.errors import ConfigError, HostError, InvalidRequest

_config = click.option(
    "--config",
    type=click.Path(path_type=Path, readable=False),
    help="Read the settings from this TOML file. Default: $AENV_CONFIG_PATH.",
)


def _prepare() -> None:
    if sys.platform != "linux":
        command = click.get_current_context().command_path
        raise HostError(f"`{command}` needs Linux; run it there, and `aenv auth` here")
    from agentenv.logs import configure_logging

    configure_logging()
    # NumPy would start a spinning thread for each CPU, for sums that the server never does.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


@click.command()
@_config
def demo(config: Path | None) -> None:
    """Start the server, score a group of forked rollouts on it, and stop it again.

    It needs no other shell and no key. What it sets up is kept for `aenv serve`.
    """
    _prepare()
    from agentenv.cli import serving

    serving.demonstrate(config)


@click.command()
@_config
def serve(config: Path | None) -> None:
    """Run the server, setting it up first if need be.

    \b
    Examples:
      aenv serve
      API_ADDR=0.0.0.0:8000 aenv serve --config /etc/aenv.toml
    """
    _prepare()
    from agentenv.cli import serving

    serving.serve(config)


@click.command()
@_config
def gateway(config: Path | None) -> None:
    """Run a gateway, which offers a cluster's nodes to clients as one server."""
    _prepare()
    from agentenv.cli import serving

    serving.gateway(config)


@click.command()
@_config
def setup(config: Path | None) -> None:
    """Fetch the guest kernel and build the base template."""
    _prepare()
    from agentenv.cli import serving

    serving.setup(config)


@click.command(hidden=True)
@_config
@click.option("--setup-only", is_flag=True, help="Do only what `aenv setup` does.")
@click.option("--setup-host", is_flag=True, hidden=True)
@click.option("--runtime-user", hidden=True)
@click.option("--runtime-group", hidden=True)
def server(config: Path | None, setup_only: bool, **provisioning: object) -> None:
    """AgentENV's name for `aenv serve`."""
    if given := [f"--{name.replace('_', '-')}" for name, value in provisioning.items() if value]:
        raise InvalidRequest(
            f"{' and '.join(given)} cannot be used: this server changes nothing on its host;"
            " run `aenv doctor` as the account that will serve, to see what it lacks"
        )
    click.get_current_context().invoke(setup if setup_only else serve, config=config)


@click.command()
@_config
def doctor(config: Path | None) -> int:
    """Say what this host has, what will be used, and how to fix what is missing."""
    _prepare()
    from agentenv.cli import doctor

    return 0 if doctor.report(config) else 1


@click.command()
@click.argument("kind", type=click.Choice(["soak"]), required=False)
@_config
@click.option(
    "--operations",
    type=POSITIVE,
    default=10_000,
    help="Run this many operations in a soak. Default: 10000.",
)
@click.option(
    "--rollouts",
    type=click.IntRange(0),
    default=2000,
    help="Run this many rollouts of a hostile policy in a soak. Default: 2000.",
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON, not a table.")
@click.option(
    "--rounds", type=POSITIVE, default=20, help="Time each quick operation this often. Default: 20."
)
@click.option(
    "--heavy-rounds",
    type=POSITIVE,
    default=3,
    help="Time each slow operation this often. Default: 3.",
)
@click.option(
    "--scale",
    type=click.FloatRange(0.01, 1),
    default=1,
    help="Do only this fraction of the work, for a quick try.",
)
@click.option(
    "--only",
    type=click.Choice([part.value for part in Part]),
    multiple=True,
    help="Run only this part. You can repeat this option. Default: all parts.",
)
@click.option("--plot", type=click.Path(path_type=Path), help="Draw the times in this SVG file.")
def bench(
    kind: str | None,
    config: Path | None,
    operations: int,
    rollouts: int,
    as_json: bool,
    plot: Path | None,
    **plan: Any,
) -> int:
    """Measure a server of its own beside the stock VMM, or `soak` it and look for leaks."""
    source = click.get_current_context().get_parameter_source
    for name in (*plan, "plot") if kind else ("operations", "rollouts"):
        if source(name) is not ParameterSource.DEFAULT:
            flag = name.replace("_", "-")
            raise InvalidRequest(f"--{flag} is {'not' if kind else 'only'} for `aenv bench soak`")
    _prepare()
    if plot and (plot.is_dir() or not os.access(plot if plot.exists() else plot.parent, os.W_OK)):
        raise ConfigError(f"--plot: cannot write {plot}; name a file in a directory that exists")
    from agentenv_bench import report, run, soak

    from agentenv.cli.serving import run_benchmark

    if kind:
        soaked = run_benchmark(config, soak.soak, soak.Plan(operations, rollouts))
        report.show(soaked, as_json=as_json)
        return 1 if soaked.failures or soaked.leaks else 0
    parts = tuple(map(Part, plan.pop("only") or Part))
    results = run_benchmark(config, run.measure, run.Plan(parts=parts, **plan))
    report.show(results, as_json=as_json)
    if plot:
        title = f"{results.guest}, on {results.host}"
        plot.write_text(report.draw(results.measures, title), "utf-8")
    return 0


@click.command()
@_config
@click.option("--dry-run", is_flag=True, help="List what would be deleted, and delete nothing.")
@click.option(
    "--forget-node", multiple=True, help="Forget the node with this ID, which must never come back."
)
def gc(config: Path | None, dry_run: bool, forget_node: tuple[str, ...]) -> None:
    """Delete unused data from the snapshot repository. Nodes can keep running meanwhile."""
    _prepare()
    from agentenv.cli import repository

    repository.collect(config, forget_node, dry_run=dry_run)


@click.command()
@_config
def verify(config: Path | None) -> int:
    """Check every manifest and chunk in the repository."""
    _prepare()
    from agentenv.cli import repository

    return 0 if repository.check(config) else 1
