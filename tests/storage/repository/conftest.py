import pytest
from harness.buckets import repository_of


@pytest.fixture(params=["posix_fs", pytest.param("oss", marks=pytest.mark.root)])
def variables(request, tmp_path):
    if request.param == "oss":
        return request.getfixturevalue("faults").variables
    return {"AENV_SNAPSHOT_STORE": tmp_path / "store"}


@pytest.fixture
async def repository(variables):
    repository = repository_of(variables)
    await repository.identities(create=True)
    return repository
