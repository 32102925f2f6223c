"""How many jobs a runner gets beyond its slots, so that quick jobs share round trips."""

# A runner gets as many jobs ahead as it has just done in this many seconds.
_WINDOW = 0.05
_MOST_AHEAD = 1000
_PAUSE = 1.0


class Pace:
    def __init__(self) -> None:
        self._window_ends = 0.0
        self._paused_until = 0.0
        self._done = 0
        self._done_before = 0

    def note_end(self, started_at: float, now: float) -> None:
        self._turn(now)
        self._done += now - started_at < _WINDOW

    def pause(self, now: float) -> None:
        self._paused_until = now + _PAUSE

    def ahead(self, now: float) -> int:
        self._turn(now)
        if now < self._paused_until:
            return 0
        return min(_MOST_AHEAD, max(self._done, self._done_before))

    def _turn(self, now: float) -> None:
        if now >= self._window_ends:
            self._done_before = self._done if now < self._window_ends + _WINDOW else 0
            self._done, self._window_ends = 0, now + _WINDOW
