# `make docs` builds the manual into site/. Neither the build nor the pages fetch anything.
site_name: lightning-bandits
site_description: Neural contextual bandits on PyTorch Lightning, built around PlugTS
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
hooks: [docs/theme/hooks.py]
watch: [lightning_bandits, README.md, CHANGELOG.md, CONTRIBUTING.md]
exclude_docs: |
  theme/*.py
  __pycache__/
not_in_nav: /source/
use_directory_urls: false  # so that the pages also open as files; search needs a server

theme:
  name: material
  font: false
  icon:
    logo: material/lightning-bolt
  features: [navigation.sections, navigation.footer, content.code.copy, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      primary: deep purple
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      primary: deep purple
extra_css: [theme/extra.css]

markdown_extensions:
  - def_list
  - tables
  - toc: {permalink: true, toc_depth: 3}
  - pymdownx.arithmatex: {generic: true}
  - pymdownx.highlight
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_section_style: list
            docstring_options: {warn_missing_types: false}
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_root_full_path: true
            show_source: false

nav:
  - Home: index.md
  - Tutorials:
      - Compare algorithms: tutorials/researcher.md
      - Explore on a ranker: tutorials/engineer.md
  - How to experiment:
      - Play your own table: your-data.md
      - Play other problems: problems.md
      - Compare and tune: comparing.md
      - Configure a run: configuration.md
      - Use your own Trainer: lightning.md
      - Add an algorithm: extending.md
      - Use devices, and resume: devices.md
      - Watch runs in W&B: wandb.md
  - How to serve:
      - Serve a ranker: plug-in.md
      - Learn new items: new-items.md
      - Serve from many processes: stores.md
  - How to use logs:
      - Read a click log: click-logs.md
      - Evaluate a policy: evaluation.md
      - Fit a policy: fitting.md
      - Replay an algorithm: replay.md
  - Explanation:
      - How PlugTS works: plugts.md
      - This library or another?: alternatives.md
      - Presets and baselines: algorithms.md
      - Architecture: architecture.md
      - Results: results.md
      - The bake-off: bakeoff.md
      - Performance: performance.md
  - Reference:
      - Python API: api.md
      - Commands and settings: settings.md
      - File formats: formats.md
      - Changelog: changelog.md
      - Contributing: contributing.md
