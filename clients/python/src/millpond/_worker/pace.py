"""How many jobs a runner gets beyond its slots, so that quick jobs share round trips."""

# A runner gets as many jobs ahead as it has just done in this many seconds.
_WINDOW = 0.05
_MOST_AHEAD = 1000


class Pace:
    def __init__(self) -> None:
        self._window_ends = 0.0
        self._done = 0
        self._done_before = 0

    def note_end(self, started_at: float, now: float, is_last_attempt: bool) -> None:
        self._turn(now)
        if is_last_attempt:
            # A job that waits in a worker that is killed uses up an attempt. If that is its last,
            # it dies without having run, so no such job is taken ahead.
            self._done = self._done_before = 0
        elif now - started_at < _WINDOW:
            self._done += 1

    def ahead(self, now: float) -> int:
        self._turn(now)
        return min(_MOST_AHEAD, max(self._done, self._done_before))

    def _turn(self, now: float) -> None:
        if now >= self._window_ends:
            self._done_before = self._done if now < self._window_ends + _WINDOW else 0
            self._done, self._window_ends = 0, now + _WINDOW
