"""What the `rivals` group asks of an engine, and how it checks and times every one alike."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from rival_files import CHECKED_IMAGES, PROMPT, Workload

RUNS = 3
SAMPLING = {"temperature": 0.7, "top_p": 0.8, "top_k": 20, "min_p": 0.0, "repetition_penalty": 1.0, "seed": 0}
_QUESTIONS = "What is in the middle of it?", "Name its three main colours.", "Is it a photo or a drawing?"


class WrongAnswer(RuntimeError):
    """An engine did other work than the rest, so its time says nothing."""


@dataclass(frozen=True)
class Question:
    image: Path
    tokens: int
    prompt: str = PROMPT
    greedy: bool = False


def timed_runs(measure: Callable[[], float]) -> list[float]:
    """RUNS of them, or fewer once five seconds are spent."""
    runs: list[float] = []
    while len(runs) < RUNS and sum(runs) < 5:
        runs.append(measure())
    return runs


def median_seconds(measure: Callable[[], float]) -> float:
    return median(timed_runs(measure))


def check_length(text: str, tokens: int) -> None:
    if len(text.split()) != tokens:  # each likely token of the checkpoint is one word
        raise WrongAnswer(f"The answer has {len(text.split())} of {tokens} tokens: {text[:200]!r}")


class Engine(ABC):
    def __init__(self, workload: Workload) -> None:
        self.workload = workload
        self._unseen = iter(workload.images("single"))
        self.caption_runs: list[float] = []

    @abstractmethod
    def answer(self, question: Question) -> tuple[str, float]:
        """The text, and the seconds from sending the question to having it."""

    @abstractmethod
    def prompt_tokens(self) -> int:
        """The length of the last question, as the engine counts it."""

    def check(self) -> float:
        """Hold its first answers against transformers' forward. Gives the seconds of the very first."""
        expected, seconds = self.workload.expected(), []
        for index in range(CHECKED_IMAGES):
            text, taken = self.answer(Question(next(self._unseen), 1, greedy=True))
            if text.strip() not in (likely := expected["first_words"][index]):
                raise WrongAnswer(f"The answer starts with {text!r}, where transformers has {likely[:5]}")
            seconds.append(taken)
        if (length := self.prompt_tokens()) != expected["prompt_tokens"]:
            raise WrongAnswer(f"The prompt has {length} tokens, where transformers has {expected['prompt_tokens']}")
        return seconds[0]

    def about_new_image(self, tokens: int) -> float:
        return self._timed(Question(next(self._unseen), tokens))

    def first_token(self) -> float:
        return median_seconds(lambda: self.about_new_image(1))

    def second_question(self) -> float:
        """To the first token of another question about the same image."""
        image = next(self._unseen)
        self._timed(Question(image, 1))
        return median(self._timed(Question(image, 1, prompt)) for prompt in _QUESTIONS)

    def caption(self) -> float:
        self.about_new_image(min(8, self.workload.caption_tokens))  # whatever decoding does once
        self.caption_runs = timed_runs(lambda: self.about_new_image(self.workload.caption_tokens))
        return median(self.caption_runs)

    def _timed(self, question: Question) -> float:
        text, seconds = self.answer(question)
        check_length(text, question.tokens)
        return seconds
