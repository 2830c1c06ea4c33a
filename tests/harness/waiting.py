import os
import time

WAIT_SECONDS = float(os.environ.get("AENV_TEST_WAIT_SECONDS", 180))


def eventually(condition, seconds=WAIT_SECONDS):
    """The first true result. `condition` may also say "not yet" by failing an assertion."""
    deadline = time.monotonic() + seconds
    delay = 0.002
    while True:
        is_last = time.monotonic() > deadline
        try:
            if result := condition():
                return result
            assert not is_last, f"still {result!r} after {seconds} s"
        except AssertionError:
            if is_last:
                raise
        time.sleep(delay)
        # Most waits are short. A long one must leave the CPU to what it waits for.
        delay = min(1.5 * delay, 0.05)
