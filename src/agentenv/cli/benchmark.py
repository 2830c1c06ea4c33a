"""`aenv bench`."""

import dataclasses
import json
import os
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any, TypeVar

import uvloop
from agentenv_bench.plot import draw
from agentenv_bench.report import Figures
from agentenv_bench.run import Plan, Results, measure
from agentenv_bench.soak import soak
from rich import box
from rich.console import Console
from rich.table import Column, Table

from agentenv.cli.doctor import require_usable_host, require_vmm, settings_with_privileges
from agentenv.cli.serving import stop_on_signals
from agentenv.cli.terminal import progress
from agentenv.config import Settings
from agentenv.config.loading import config_path
from agentenv.errors import ConfigError
from agentenv.tasks import cancel_on
from agentenv.templates.dependencies.cache import Dependencies

T = TypeVar("T")


def _table(first: str, *others: str) -> Table:
    return Table(first, *(Column(each, justify="right") for each in others), box=box.MARKDOWN)


def _cells(figures: Figures | None) -> list[str]:
    return [f"{figures.p50:.1f}", f"{figures.p99:.1f}"] if figures else ["", ""]


def _print(results: Results) -> None:
    measures = _table("measure", "samples", "p50", "p99", "stock p50", "stock p99", "floor p50")
    for each in results.measures:
        cells = (
            str(each.aenv.samples),
            *_cells(each.aenv),
            *_cells(each.stock),
            _cells(each.floor)[0],
        )
        measures.add_row(f"{each.name}, {each.unit}", *cells)
    targets = _table("target", "value", "goal", "met")
    for target in results.targets:
        goal = f"{target.bound} {target.limit}"
        targets.add_row(target.name, str(target.value), goal, "yes" if target.met else "NO")
    print(f"host:  {results.host}\nVMM:   {results.platform}\nguest: {results.guest}")
    if results.plan.scale != 1:
        print(f"The workloads were scaled by {results.plan.scale}; the targets are set for 1.")
    Console(width=120, markup=False).print(measures, targets)


def _measured(config: Path | None, begin: Callable[[Settings], Coroutine[Any, Any, T]]) -> T:
    settings = settings_with_privileges(config)
    require_usable_host(settings)
    Dependencies(settings).fetch(progress)
    require_vmm(settings)

    async def work() -> T:
        return await cancel_on(stop_on_signals(), begin(settings))

    return uvloop.run(work())


def run_soak(config: Path | None, operations: int, *, as_json: bool) -> bool:
    """Whether nothing failed and nothing leaked."""
    results = _measured(config, lambda s: soak(s, config_path(config), operations, progress))
    found = dataclasses.asdict(results)
    if as_json:
        print(json.dumps(found, indent=2))
    else:
        counts = ", ".join(f"{count} {kind}" for kind, count in results.operations.items())
        print(f"In {results.seconds} s: {counts}.\n{len(results.failures)} failed.")
        print(*map(ascii, results.failures), sep="\n")
        table = _table("held", "before", "after", "leaks")
        for name, before in found["before"].items():
            table.add_row(
                name, str(before), str(found["after"][name]), "YES" * (name in results.leaks)
            )
        Console(width=120, markup=False).print(table)
    return not results.failures and not results.leaks


def run(config: Path | None, plan: Plan, *, as_json: bool, plot: Path | None) -> None:
    if plot and (plot.is_dir() or not os.access(plot if plot.exists() else plot.parent, os.W_OK)):
        raise ConfigError(f"--plot: cannot write {plot}")
    results = _measured(config, lambda s: measure(s, config_path(config), plan, progress))
    if as_json:
        print(json.dumps(dataclasses.asdict(results), indent=2))
    else:
        _print(results)
    if plot:
        plot.write_text(draw(results.measures, f"{results.guest}, on {results.host}"), "utf-8")
