"""Tells a frozen round loop from a slow one, by how long it has been silent."""

_IDLE_S = 15.0  # an idle loop reports every second
_SLACK = 4  # times the longest silence that has ended in good time
_HOPELESS = 4  # times the patience


class Watchdog:
    """Judges whether a round loop is frozen.

    Silence is counted in the watcher's own waits, so a machine that was suspended does not seem frozen.
    """

    def __init__(self, round_s: float) -> None:
        """`round_s` is more than the widest round should take. Longer contexts raise it as they come."""
        self._round_s = round_s
        self._silent_s = 0.0
        self._working = False

    @property
    def frozen(self) -> str | None:
        """The cause, if the loop has been silent for longer than any round explains."""
        return f"the engine has not answered for {self._silent_s:.0f} s" if self._silent_s > self._patience_s else None

    @property
    def hopeless(self) -> bool:
        """Whether it has been frozen for so long that a restart is better than more waiting."""
        return self._silent_s > _HOPELESS * self._patience_s

    def waited(self, seconds: float) -> None:
        self._silent_s += seconds

    def heard(self, idle: bool) -> None:
        if not self.frozen:
            self._round_s = max(self._round_s, _SLACK * self._silent_s * self._working)
        self._silent_s, self._working = 0.0, not idle

    @property
    def _patience_s(self) -> float:
        return _IDLE_S + self._round_s * self._working
