"""The lab's power is cut while it works. Its page cache goes, and its disk stays."""

import json
import subprocess

import pytest
from harness.fetch import ROOT
from harness.server import clean_environment

pytestmark = [pytest.mark.root, pytest.mark.slow, pytest.mark.timeout(2 * 3600)]


def lab(disk, *arguments):
    """`python -m harness.outage`, in a lab that has this disk."""
    inside = "env", "PYTHONPATH=tests", "python", "-um", "harness.outage", *arguments
    variables = clean_environment(AENV_LAB_DISK=disk, AENV_VMM_DRIVER="qemu")
    command = [ROOT / "scripts/lab", *inside]
    return subprocess.Popen(command, env=variables, cwd=ROOT, stdout=subprocess.PIPE, text=True)


def test_what_was_reported_durable_restores_byte_for_byte(tmp_path):
    with lab(disk := tmp_path / "disk") as first:
        reports = list(map(json.loads, first.stdout))
    print(reports)
    assert [each["durable"] for each in reports] == [True, True, True, False, False]
    with lab(disk, json.dumps(reports)) as second:
        found = list(map(json.loads, second.stdout))
    print(found)
    assert second.returncode == 0
    for report, seen in zip(reports, found, strict=True):
        is_named_lost = "lost" in seen or (report["kind"] == "snapshot" and "not found" in seen)
        assert seen == report["content"] or (is_named_lost and not report["durable"])
    assert "fault: platform" in found[-1]
