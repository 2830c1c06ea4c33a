"""Lets a client command clean up when it is told to stop."""

import signal


class Stopped(BaseException):
    def __init__(self, number: int) -> None:
        self.number = number


def unwind_on_signals() -> None:
    """As on Ctrl-C."""

    def stop(number: int, _frame: object) -> None:
        raise Stopped(number)

    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, stop)
