"""A MkDocs hook that typesets LaTeX equations as MathML, which browsers render without a script or a download."""

import html
import re

from latex2mathml.converter import convert
from mkdocs.exceptions import PluginError

EQUATION_PATTERN = re.compile(r'<(span|div) class="arithmatex">\\[(\[](.*?)\\[)\]]</\1>', re.DOTALL)


def render_equation(match):
    mathml = convert(html.unescape(match[2]), display="inline" if match[1] == "span" else "block")
    if "\\" in mathml:
        raise PluginError(f"latex2mathml does not know a command in the equation {match[2]}")
    return mathml


def on_page_content(content, **_):
    return EQUATION_PATTERN.sub(render_equation, content)
