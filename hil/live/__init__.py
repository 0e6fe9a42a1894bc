"""The live page. A thread samples the run a few times a second, a subprocess serves it, and the browser renders it."""
