"""Escaping of CSV cells for spreadsheets."""


def escape_formula(value: object) -> object:
    """Prefix `value` with an apostrophe if it is a string that a spreadsheet would evaluate as a formula."""
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value
