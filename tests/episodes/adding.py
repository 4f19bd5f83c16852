"""A user's file: one tool, environments that have the same tool, and a reward."""

import threading
from pathlib import Path


def add(a: int, b: int) -> int:
    """Adds.

    Args:
        a: One number.
        b: Another.
    """
    if a == 3:
        raise ValueError("3 is too large")
    return a + b


class Tally:
    def reset(self, question, **_):
        self.total, self.question, self.lock = 0, question, threading.Lock()  # a lock cannot be pickled

    def add(self, a: int, b: int) -> int:
        """Adds.

        Args:
            a: One number.
            b: Another.
        """
        self.total += (result := add(a, b))
        return result

    def get_reward(self):
        return self.total


class Bonus(Tally):
    """It reads a file, which no hash of its code covers."""

    def reset(self, question, bonus):
        self.bonus = int(Path(bonus).read_text())
        super().reset(question)

    def add(self, a: int, b: int) -> int:
        return super().add(a, b + self.bonus)


class Hinting(Tally):
    def reset(self, question, hint):
        super().reset(question)
        return hint


class Doubling:
    def reset(self, question):
        self.question = question

    def double(self, a: int) -> int:
        """Doubles.

        Args:
            a: The number.
        """
        return 2 * a

    def get_reward(self):
        return -1


TASKS = {"tally": Tally, "doubling": Doubling}


def is_of_its_row(environments, environment):
    return [type(each).__name__.lower() == name for each, name in zip(environments, environment, strict=True)]


def is_yes(completions, **_):
    return [float(completion[-1]["content"] == "yes") for completion in completions]


def tallied(environments, prompts):
    assert all(prompt[-1]["content"] == each.question for prompt, each in zip(prompts, environments, strict=True))
    return [each.total % 3 for each in environments]
