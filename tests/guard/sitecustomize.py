"""Python runs this at start-up in every process that the suite starts: tests/loopback.py puts it on PYTHONPATH."""

import loopback_guard

loopback_guard.install()
