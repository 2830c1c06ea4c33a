import time


def eventually(condition, seconds=60):
    """The first true result. `condition` may also say "not yet" by failing an assertion."""
    deadline = time.monotonic() + seconds
    while True:
        is_last = time.monotonic() > deadline
        try:
            if result := condition():
                return result
            assert not is_last, f"still {result!r} after {seconds} s"
        except AssertionError:
            if is_last:
                raise
        time.sleep(0.1)
