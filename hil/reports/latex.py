"""Escaping arbitrary text as LaTeX source that compiles with pdfLaTeX, XeLaTeX and LuaLaTeX, and needs no package."""

import re
import unicodedata

_GREEK_NAMES = (
    "alpha beta gamma delta zeta eta theta iota kappa mu nu xi pi rho sigma tau upsilon chi psi omega "
    "Gamma Delta Theta Xi Pi Sigma Upsilon Phi Psi Omega"
)
_MATH_COMMANDS = {
    unicodedata.lookup(f"GREEK {'CAPITAL' if name.istitle() else 'SMALL'} LETTER {name}"): name
    for name in _GREEK_NAMES.split()
} | {
    "λ": "lambda", "Λ": "Lambda", "ε": "varepsilon", "ϵ": "epsilon", "φ": "varphi", "ϕ": "phi", "\N{MICRO SIGN}": "mu",
    "\N{MULTIPLICATION SIGN}": "times", "±": "pm", "·": "cdot", "≤": "leq", "≥": "geq", "≈": "approx", "≠": "neq",
    "∞": "infty", "→": "rightarrow", "←": "leftarrow", "√": "surd", "∈": "in", "\N{SCRIPT SMALL L}": "ell",
}  # fmt: skip
_ESCAPES = {character: rf"$\{name}$" for character, name in _MATH_COMMANDS.items()}
_ESCAPES |= {"\N{MINUS SIGN}": "$-$", "°": r"$^\circ$", "²": "$^2$", "³": "$^3$"}
_ESCAPES |= {character: f"\\{character}" for character in "#$%&_{}"}
_ESCAPES |= {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
_ESCAPES |= {"<": r"\textless{}", ">": r"\textgreater{}", "`": r"\`{}", '"': r"\texttt{\char34}"}
_ESCAPES |= {"[": "{[}", "*": "{*}"}  # At the start of a row, these would be arguments of the preceding `\\`.
_T1_ONLY_CHARACTERS = frozenset("«»ÐðÞþĐđŊŋĄąĘęĮįŲųǪǫ\u02db\u201a\u201e\u2039\u203a")
"""pdfLaTeX defines these, but they are an error in its default font encoding, OT1."""


def normalize_line(text: str) -> str:
    """Return `text` in composed Unicode form on one line, without control characters."""
    return "".join(filter(str.isprintable, unicodedata.normalize("NFC", " ".join(text.split()))))


def escape_latex(text: str) -> str:
    """Return source that typesets `text`. A character that pdfLaTeX has no definition for appears as its code point."""
    source = "".join(map(_escape_character, normalize_line(text)))
    return re.sub(r"([-'])(?=\1)", r"\1{}", source)  # Doubled, these would form a ligature.


def _escape_character(character: str) -> str:
    if character in _ESCAPES or character.isascii():
        return _ESCAPES.get(character, character)
    if character in _T1_ONLY_CHARACTERS:
        return rf"{{\ifdefined\Umathcode\else\fontencoding{{T1}}\selectfont\fi {character}}}"
    # \Umathcode exists in the Unicode engines, and u8:X wherever the kernel or a package has defined X for pdfTeX.
    is_available = rf"\ifnum0\ifdefined\Umathcode1\fi\ifcsname u8:\detokenize{{{character}}}\endcsname1\fi>0"
    return rf"{{{is_available} {character}\else[U+{ord(character):04X}]\fi}}"
