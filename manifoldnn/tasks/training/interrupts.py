"""Ensures that an interrupt stops a loop even if its `KeyboardInterrupt` is discarded.

Python discards an exception that is raised in a finalizer or a weakref callback, and an extension
module may replace it with another one.
"""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType


@contextmanager
def track_interrupts() -> Iterator[Callable[[], None]]:
    """Yields a function that raises `KeyboardInterrupt` if a signal has already raised one.

    It covers SIGINT and SIGTERM where their handler is `signal.default_int_handler`. Other
    handlers are not replaced.
    """
    received: list[int] = []

    def handle_signal(signal_number: int, frame: FrameType | None) -> None:
        received.append(signal_number)
        raise KeyboardInterrupt

    def raise_if_interrupted() -> None:
        if received:
            raise KeyboardInterrupt from None

    is_main_thread = threading.current_thread() is threading.main_thread()
    signal_numbers = [
        signal_number
        for signal_number in (signal.SIGINT, signal.SIGTERM)
        if is_main_thread and signal.getsignal(signal_number) is signal.default_int_handler
    ]
    try:
        for signal_number in signal_numbers:
            signal.signal(signal_number, handle_signal)
        yield raise_if_interrupted
    except Exception:
        raise_if_interrupted()
        raise
    finally:
        for signal_number in signal_numbers:
            signal.signal(signal_number, signal.default_int_handler)
    raise_if_interrupted()
