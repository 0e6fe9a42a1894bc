"""Instruments' text formats that are recognized but not read, so that the error can give the true cause."""

import re

from hil.errors import InputError

TOUCHSTONE_ADVICE = "from a network analyzer, export Touchstone (.s2p) instead"

_CAUSE_BY_SIGNATURE = {
    r"PNT\W+FREQ1\.": "this is Anritsu's table, whose columns are numbered and do not name their traces",
    r"Frequency\W+Formatted Data": "columns titled Formatted Data do not say what their numbers mean",
    r"BEGIN +(ACDATA|NDATA)\b": "this is an MDIF file, which airsum does not read",
}


def reject_unsupported_format(text: str) -> None:
    """Raise `InputError` if a line of `text` starts with the signature of such a format."""
    for signature, cause in _CAUSE_BY_SIGNATURE.items():
        if re.search(rf'^[ "]*{signature}', text, re.MULTILINE | re.IGNORECASE):
            raise InputError(f"{cause}; {TOUCHSTONE_ADVICE}")
