"""A MkDocs hook that converts each notebook to a page, with its stored outputs and a download link."""

import html

import nbformat
from mkdocs.structure.files import File


def render_output(output):
    """Return a cell's output as an HTML block: its HTML representation if it has one, and otherwise its text."""
    data = output.get("data", {"text/plain": output.get("text")})
    content = data.get("text/html") or f"<pre>{html.escape(data['text/plain'])}</pre>"
    return f'<div class="notebook-output" data-search-exclude>\n{content}\n</div>'


def render_cell(cell):
    if cell.cell_type == "markdown":
        return cell.source
    return "\n\n".join([f"```python\n{cell.source}\n```", *map(render_output, cell.outputs)])


def on_files(files, config):
    for file in [file for file in files if file.src_uri.endswith(".ipynb")]:
        blocks = [render_cell(cell) for cell in nbformat.reads(file.content_string, as_version=4).cells]
        blocks.append(f'[Download this notebook]({file.name}.ipynb "notebook")\n')
        files.append(File.generated(config, file.src_uri.replace(".ipynb", ".md"), content="\n\n".join(blocks)))


def on_page_markdown(markdown, **_):
    return markdown.replace(".ipynb)", ".md)")
