"""The scheduler's record of which prompts the ranks hold."""

import itertools
from collections import Counter

from zoo.core.prompt import Prompt
from zoo.engine.plan import StepPlan


class PromptTracker:
    """Sends a prompt to the ranks once, however many chunks and sequences use it.

    Each sequence that has chunks to come holds its prompt. The ranks drop a prompt that no sequence holds.
    """

    def __init__(self) -> None:
        self._hold_counts: Counter[Prompt] = Counter()
        self._numbers: dict[Prompt, int] = {}  # of the prompts that the ranks have
        self._new_numbers = itertools.count()

    def hold(self, prompt: Prompt) -> None:
        self._hold_counts[prompt] += 1

    def release(self, prompt: Prompt) -> None:
        self._hold_counts[prompt] -= 1
        if not self._hold_counts[prompt]:
            del self._hold_counts[prompt]

    def send(self, prompt: Prompt, plan: StepPlan) -> int:
        """Add the prompt to `plan` unless the ranks have it. Returns the number by which they know it."""
        if prompt not in self._numbers:
            number = next(self._new_numbers)
            self._numbers[prompt] = number
            plan.new_prompts[number] = prompt
        return self._numbers[prompt]

    def take_finished(self) -> list[int]:
        """The numbers of the prompts that the ranks are to drop."""
        finished = []
        for prompt in list(self._numbers):
            if prompt not in self._hold_counts:
                finished.append(self._numbers.pop(prompt))
        return finished

    def forget_sent(self) -> None:
        """Note that the ranks have dropped every prompt."""
        self._numbers.clear()
