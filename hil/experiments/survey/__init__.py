"""Measures every transmitter's gain in each mirror state, at a series of antenna placements."""

from hil.experiments.survey.plan import ALL_STATES
from hil.experiments.survey.procedure import SurveyProgress, derive_placement_seed, take_survey

__all__ = ["ALL_STATES", "SurveyProgress", "derive_placement_seed", "take_survey"]
