"""Power control: optimization of precoders, combiners, beams and mirror states, as pure functions of the gains."""

from hil.power.alternating import alternating_plan
from hil.power.beam_selection import select_beam_states
from hil.power.beams import BeamPlan, beam_plan
from hil.power.optimal import compute_optimal_mse, optimal_plan
from hil.power.plan import Plan
from hil.power.selection import select_states
from hil.power.subcarriers import subcarrier_plan

__all__ = [
    "BeamPlan",
    "Plan",
    "alternating_plan",
    "beam_plan",
    "compute_optimal_mse",
    "optimal_plan",
    "select_beam_states",
    "select_states",
    "subcarrier_plan",
]
