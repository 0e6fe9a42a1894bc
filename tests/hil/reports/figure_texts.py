"""Reading the figures of a report page."""

import base64
import re
from xml.etree import ElementTree


def extract_figure_texts(page):
    """Return the text elements of every SVG figure in the HTML `page`."""
    images = re.findall(r'src="data:image/svg\+xml;base64,([^"]+)"', page)
    return [text.strip() for image in images for text in ElementTree.fromstring(base64.b64decode(image)).itertext()]
