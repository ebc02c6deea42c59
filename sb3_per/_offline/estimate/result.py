"""What ``estimate_return`` returns."""

import dataclasses
import math


@dataclasses.dataclass(frozen=True)
class ReturnEstimate:
    """A policy's estimated return, beside that of the logged actions. It prints as a few sentences.

    ```python
    from sb3_per import ReturnEstimate

    print(ReturnEstimate(value=58.4, logged_value=51.1, gain_low=4.1, gain_high=10.5, agreement=0.43, gamma=0.9))
    ```

    :ivar value: the policy's expected discounted return from the first states of the log's episodes
    :ivar logged_value: the same for the logged actions, by the same method
    :ivar gain_low: the lower end of a 95% interval for ``value - logged_value``
    :ivar gain_high: the upper end of that interval
    :ivar agreement: the share of the log's steps in which the policy does what was logged, or comes within a tenth of
        the logged range of a continuous action
    :ivar gamma: the discount of both returns
    """

    value: float
    logged_value: float
    gain_low: float
    gain_high: float
    agreement: float
    gamma: float

    def __str__(self) -> str:
        if self.gain_low > 0:
            verdict = "The policy is probably better than what was logged."
        elif self.gain_high < 0:
            verdict = "The policy is probably worse than what was logged."
        else:
            verdict = "The log does not show whether the policy is better or worse than what was logged."
        return (
            f"{verdict}\n"
            f"Its estimated return is {self._rounded(self.value)}, against {self._rounded(self.logged_value)} "
            f"for the logged actions, with a discount of {self.gamma:g}.\n"
            f"The 95% interval for its gain is from {self._rounded(self.gain_low)} "
            f"to {self._rounded(self.gain_high)}.\n"
            f"It does about what was logged in {self.agreement:.0%} of the steps."
        )

    def _rounded(self, number: float) -> str:
        """Format a return with as many decimals as show two digits of the interval's width."""
        width = self.gain_high - self.gain_low
        if width <= 0:
            return f"{number:,g}"
        decimals = max(1 - math.floor(math.log10(width)), 0)
        return f"{number:,.{decimals}f}"
