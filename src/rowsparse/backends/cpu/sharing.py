"""Finds out whether short replays end sooner on all threads or on one, by timing both.

A training step reads the rows that the last one wrote. If the cores share no cache, moving those
rows between them takes longer than the arithmetic that a second thread saves. Which cores a
process gets can change at any time, so the other way is tried now and then. The choice is one for
the process, as it decides where a function leaves its rows for the optimizer. Results do not
depend on it.
"""

_LONGEST = 1 << 25  # elements, beyond which the rows do not stay in a core's cache anyway
_TRIAL, _SETTLING = (
    16,
    4,
)  # replays in a trial, and those of them in which the rows are still moving
_LEAST_PAUSE = 0.02  # seconds of replays between two trials
_PAUSE_PER_LOSS = 50  # so that trials take at most a fiftieth of the time
_WORTH_A_CHANGE = 0.9  # the most that a trial may take of the usual time


class Timing:
    """The seconds that one recording takes for each element, when it is run in the usual way."""

    __slots__ = ("changes", "rate")

    def __init__(self) -> None:
        self.rate, self.changes = 0.0, -1  # The rate holds until the usual way changes again.


class Sharing:
    """The choice between all threads and one. A race between threads can only spoil a trial."""

    def __init__(self) -> None:
        self._changes = 0  # of the usual way, which is one thread if they are odd
        self._pause, self._trial = _LEAST_PAUSE, 0  # the seconds, or else replays, that are left
        self._expected = self._taken = 0.0  # in the present trial

    def runs_alone(self, work: int) -> bool:
        """Return whether to give a replay one thread, if it is likely to have this much work."""
        return 0 < work <= _LONGEST and self._changes % 2 != (self._trial > 0)

    def note(self, timing: Timing, work: int, seconds: float) -> None:
        """Learn from a replay that was run as `runs_alone` said."""
        if not 0 < work <= _LONGEST:
            return
        is_known = timing.changes == self._changes
        if self._trial <= 0:
            rate = seconds / work  # One slow replay, as after a pause, is soon forgotten.
            timing.rate = min((3 * timing.rate + rate) / 4, 1.25 * rate) if is_known else rate
            timing.changes, self._pause = self._changes, self._pause - seconds
            if self._pause < 0:
                self._trial, self._expected, self._taken = _TRIAL, 0.0, 0.0
            return
        self._trial -= 1
        if is_known and self._trial < _TRIAL - _SETTLING:
            self._expected += timing.rate * work
            self._taken += seconds
        if self._trial <= 0:
            self._changes += self._taken < _WORTH_A_CHANGE * self._expected
            self._pause = max(_LEAST_PAUSE, _PAUSE_PER_LOSS * (self._taken - self._expected))


sharing = Sharing()
