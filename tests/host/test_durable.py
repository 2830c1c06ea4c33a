import fcntl

import pytest

from agentenv.host import durable, probes


def test_on_a_network_file_system_another_hosts_lock_keeps_us_out(tmp_path, monkeypatch):
    with durable.locked(tmp_path, wait=False):
        assert not list(tmp_path.iterdir())
    monkeypatch.setattr(probes, "network_file_system", lambda _: "nfs4")
    # A file's lock is all that would be seen of that host.
    with open(tmp_path / ".lock", "ab") as theirs:
        fcntl.flock(theirs, fcntl.LOCK_EX)
        with pytest.raises(BlockingIOError), durable.locked(tmp_path, wait=False):
            pass
