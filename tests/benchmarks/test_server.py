from agentenv_bench.server import own_variables

from agentenv.config.loading import load_settings


def test_its_server_runs_guests_as_the_real_one_does_and_shares_nothing_with_it(tmp_path):
    (tmp_path / "real.toml").write_text(
        """
        api_key = "e2b_00"
        database_url = "postgresql://db.test/aenv"
        tls.local_ca = true
        custom_extension.url = "http://extension.test"
        machine.vcpu_count = 1
        machine.disk_rate_limit = {enabled = true, iops = 500}
        network.dns_servers = ["192.0.2.1"]
        snapshot.repository_backend = "oss"
        """
    )
    real = {
        "AENV_CONFIG_PATH": str(tmp_path / "real.toml"),
        "AENV_BACKEND_OSS_BUCKET": "production",
        "AENV_SNAPSHOT_STORE": "/shared",
        "AENV_VMM_DRIVER": "qemu",
    }
    settings = load_settings(environ=real)
    own = load_settings(environ=real | own_variables(settings, tmp_path))
    assert (own.machine, own.vmm, own.network) == (settings.machine, settings.vmm, settings.network)
    assert (own.database_url, own.custom_extension.url, own.tls.is_on) == (None, None, False)
    assert (own.snapshot.repository_backend, own.backend.oss.bucket) == ("posix_fs", "")
    assert own.snapshot_store.is_relative_to(tmp_path)
