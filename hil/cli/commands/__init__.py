"""One module per command, named after it, whose `command` is a function or a `typer.Typer` of subcommands.

All are imported at start-up, so they defer slow imports (including NumPy and pydantic) to their functions.
"""
