import pytest

from tests.remote_timeouts import extend_timeouts


@pytest.fixture
def long_timeouts(monkeypatch):
    extend_timeouts(monkeypatch.setattr)
