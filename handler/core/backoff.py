"""Waits between attempts."""

import random


class Backoff:
    """Doubles up to `most`, with jitter so that many callers do not return together."""

    def __init__(self, first: float = 0.1, most: float = 2.0) -> None:
        self._first = self._next = first
        self._most = most
        self.failures = 0

    def failed(self, at_least: float | None = None) -> float:
        """The time to wait now; `at_least` is what the server asked for."""
        wait, self._next = self._next, min(self._next * 2, self._most)
        self.failures += 1
        return (at_least or 0) + random.uniform(wait / 2, wait)

    def succeeded(self) -> None:
        self._next, self.failures = self._first, 0

    @property
    def worth_logging(self) -> bool:
        """True for the 1st, 2nd, 4th, 8th... failure in a row."""
        return self.failures.bit_count() == 1
