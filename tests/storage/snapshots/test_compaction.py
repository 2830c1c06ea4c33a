from hypothesis import given
from hypothesis import strategies as st

from agentenv.storage.snapshots.store import run_length


def grow(sizes, max_depth):
    """The deepest that the stack gets, and how much is copied."""
    layers, deepest, copied = [], 0, 0
    for size in sizes:
        layers.append(size)
        if count := run_length(layers, max_depth):
            layers[-count:] = [sum(layers[-count:])]
            copied += layers[-1]
        deepest = max(deepest, len(layers))
    return deepest, copied


@given(st.lists(st.integers(0, 1 << 30), max_size=200), st.integers(2, 20))
def test_a_stack_never_stays_deeper_than_the_limit(sizes, max_depth):
    assert grow(sizes, max_depth)[0] <= max_depth


def test_small_changes_do_not_keep_rewriting_a_large_layer():
    assert grow([1_000_000] + [1] * 5000, 12)[1] < 5000 * 25
