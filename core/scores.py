"""The documented import path of `score`."""

from .evaluation.scores import Scores, score

__all__ = ["Scores", "score"]
