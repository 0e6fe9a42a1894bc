site_name: airsum
site_description: A testbed for federated learning over the air
strict: true
exclude_docs: |
  *.py
  __pycache__/
hooks:
  - docs/site_hooks/root_pages.py
  - docs/site_hooks/notebooks.py
  - docs/site_hooks/equations.py
  - docs/site_hooks/key_search.py
  - docs/site_hooks/offline_search.py
validation: {omitted_files: warn, absolute_links: warn, unrecognized_links: warn, anchors: warn}
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
extra_css: [site.css]
extra_javascript: [site.js]
extra:
  # offline_search.py generates this script. Material downloads its own unless the name contains `iframe-worker`.
  polyfills: [assets/iframe-worker-replacement.js]
markdown_extensions:
  - tables
  - pymdownx.superfences
  - pymdownx.arithmatex: {generic: true}
plugins:
  - search
  - offline
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            heading_level: 3
            filters: ["!^_"]
            members_order: source
            preload_modules: [hil]  # `airsum` exports its exceptions from there.
nav:
  - index.md
  - Tutorials:
      - A first study: tutorials/first-study.md
      - A first bench: tutorials/first-bench.md
      - Your own scheme: tutorials/own-scheme.md
  - Studies:
      - python.md
      - learning.md
      - channel.md
      - symbol-bench.md
      - broadband.md
      - own-channel.md
      - scheduling.md
      - schemes.md
      - planning.md
      - compression.md
      - privacy.md
      - mirrors-in-a-cell.md
      - baselines.md
      - antennas.md
      - noma.md
      - exact-sums.md
      - sweeps.md
      - extending.md
  - Benches:
      - bench.md
      - remote.md
      - live.md
      - mirror.md
      - mirror-experiment.md
      - mirror-board.md
      - independence.md
      - instruments.md
      - rooms.md
      - waveform-bench.md
      - emulator.md
      - gnuradio.md
  - Reference:
      - concepts.md
      - glossary.md
      - files.md
      - keys.md
      - python-reference.md
      - physical-layer.md
      - performance.md
      - papers.md
      - changelog.md
      - contributing.md
      - Licence: license.md
