import pytest

from tests.cluster.support import Cluster


@pytest.fixture
def cluster():
    with Cluster() as workers:
        yield workers
