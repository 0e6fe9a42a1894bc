"""A MkDocs hook that lets the search run from disk, without the script that Material would download for it.

A browser does not start a worker from a `file:` URL, but it starts one from a blob that holds the same source.
"""

import json
from pathlib import Path

from mkdocs.structure.files import File

SCRIPT = """
window.Worker = class extends Worker {
  constructor() {
    super(URL.createObjectURL(new Blob([%s], { type: "text/javascript" })));
  }
};
"""


def on_files(files, config):
    (worker,) = (file for file in files if Path(file.src_uri).match("workers/search.*.min.js"))
    (script_path,) = config.extra["polyfills"]
    files.append(File.generated(config, script_path, content=SCRIPT % json.dumps(worker.content_string)))
