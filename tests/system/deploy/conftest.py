import shutil
import subprocess

import pytest
from harness.deploying import HOST_TAR, WHEELHOUSE
from harness.fetch import NPM_CACHE


@pytest.fixture
def debian(tmp_path):
    """The files of a host that has the packages, and whose pip and npm need no network."""
    (root := tmp_path / "root").mkdir(0o755)
    subprocess.run(["tar", "--xattrs", "-C", root, "-xf", HOST_TAR], check=True)
    shutil.copytree(WHEELHOUSE, root / "wheelhouse")
    (root / "etc/pip.conf").write_text("[global]\nno-index = true\nfind-links = /wheelhouse\n")
    shutil.copytree(NPM_CACHE, root / "root/.npm", dirs_exist_ok=True)
    shutil.copy(NPM_CACHE / "npmrc", root / "root/.npmrc")
    return root
