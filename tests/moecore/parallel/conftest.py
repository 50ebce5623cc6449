import pytest

from tests.ranks import Ranks


# Not for longer: each group that a test has made leaves a thread that polls.
@pytest.fixture(scope="module")
def on_ranks():
    """`on_ranks(size, function, *arguments)` calls the function in each process of a gloo group of that size."""
    groups = {}
    yield lambda size, *call: groups.setdefault(size, Ranks(size)).run(*call)
    for ranks in groups.values():
        ranks.stop()
