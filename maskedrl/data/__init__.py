"""Offline episodes: reading, checking, windowing and normalising. Imports no simulator."""

from maskedrl.data.episodes import Episode, Episodes
from maskedrl.data.normalizer import Normalizer
from maskedrl.data.observations import flatten_observation
from maskedrl.data.sources import load
from maskedrl.data.windows import Windows

__all__ = ["Episode", "Episodes", "Normalizer", "Windows", "flatten_observation", "load"]
