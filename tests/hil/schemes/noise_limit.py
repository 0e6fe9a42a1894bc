"""Support for tests of the planner that the noise controller must not affect."""

from hil.schemes.planning.noise_control import MAX_LIMIT, NoiseController


def hold_max_noise_limit(monkeypatch):
    monkeypatch.setattr(NoiseController, "clip_limit", lambda controller, _: setattr(controller, "limit", MAX_LIMIT))
