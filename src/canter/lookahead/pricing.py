"""What another row in a step costs on this machine, learned from the steps themselves."""

import math
from collections import defaultdict

from canter.graph.batch import MAX_ROWS

# Where to start from. They are hopeful, since only the rows that are bought get their prices corrected.
_FIRST_ELASTICITIES = (0.07, 0.15, 0.25, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0, 1.0)
_FIRST_DOUBT, _DRIFT, _NOISE = 0.2**2, 0.004**2, 0.08**2  # variances: of an elasticity, of its change, and of a timing
_STEPS = [0.0, 0.0, *(math.log(rows / (rows - 1)) for rows in range(2, MAX_ROWS + 1))]
_BANDS = [0, 0, *(rows - 2 if rows <= 8 else (rows - 1).bit_length() + 3 for rows in range(2, MAX_ROWS + 1))]


class Prices:
    """A step's time grows as rows ^ elasticity, with an elasticity for each band of rows and each scale of context.

    Only the ratio of each step to the one before is used, so the machine's drifting speed cancels out.
    """

    def __init__(self) -> None:
        self._by_scale: dict[int, tuple[list[float], list[float]]] = {}
        self._elasticities = list(_FIRST_ELASTICITIES)
        self._doubts: list[float] = []
        self._last = (0, 0, 0.0)
        self.step_seconds = 0.0  # of late, for the same answers with no guesses
        self.set_context(0)

    def set_context(self, length: int) -> None:
        """Attention makes rows dearer as the context grows. A new scale starts from the latest one's prices."""
        if (scale := (length >> 10).bit_length()) not in self._by_scale:
            self._by_scale[scale] = self._elasticities.copy(), [_FIRST_DOUBT] * len(self._elasticities)
        self._elasticities, self._doubts = self._by_scale[scale]

    def growth(self, rows: int) -> float:
        """The time of a step with this many rows, over that of one with a row fewer."""
        return math.exp(self._elasticities[_BANDS[rows]] * _STEPS[rows])

    def row_time(self, rows: int, spare: int) -> float:
        """Of each of the first few guesses, in steps of so many rows."""
        guesses = min(2 * rows + 1, spare)
        average = (math.prod(map(self.growth, range(rows + 1, rows + guesses + 1))) - 1) / guesses
        return max(average, self.growth(rows + 1) - 1)  # if the first is never bought, the others stay hopeful

    def learn(self, answers: int, rows: int, seconds: float) -> None:
        """A Kalman filter's update: the bands that are most in doubt take most of the surprise."""
        (answers_before, rows_before, seconds_before), self._last = self._last, (answers, rows, seconds)
        plain = seconds / math.prod(map(self.growth, range(answers + 1, rows + 1)))
        self.step_seconds += (plain - self.step_seconds) / (8 if answers == answers_before else 1)
        if answers != answers_before or rows == rows_before or not seconds or not seconds_before:
            return
        spans: dict[int, float] = defaultdict(float)
        for row in range(min(rows, rows_before) + 1, max(rows, rows_before) + 1):
            spans[_BANDS[row]] += _STEPS[row]
        surprise = math.log(seconds / seconds_before) * (1 if rows > rows_before else -1)
        variance = _NOISE
        for band, span in spans.items():
            surprise -= self._elasticities[band] * span
            variance += self._doubts[band] * span * span
        most = 2 * math.sqrt(variance)  # a step that the system interrupted must not count for much
        believed = abs(surprise) <= most  # but if such steps keep coming, the doubt must still be there
        surprise = max(min(surprise, most), -most)
        for band, span in spans.items():
            gain = self._doubts[band] * span / variance
            self._elasticities[band] = max(self._elasticities[band] + gain * surprise, 0.0)
            self._doubts[band] += _DRIFT - believed * gain * span * self._doubts[band]
