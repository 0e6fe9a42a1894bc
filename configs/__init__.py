"""The files that `airsum init` copies; installed as `hil.configs`."""
