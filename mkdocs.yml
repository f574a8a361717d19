site_name: manifoldnn
site_description: Graph neural networks in which geometry is a plug-in
copyright: MIT license. Copyright (c) the manifoldnn contributors.

theme:
  name: material
  # System fonts, and formulas as MathML, so that the site needs no network.
  font: false
  features: [content.code.copy, navigation.sections, navigation.footer, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      primary: indigo
      toggle: {icon: material/weather-night, name: Switch to dark mode}
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      primary: indigo
      toggle: {icon: material/weather-sunny, name: Switch to light mode}

extra_css: [style.css]
hooks: [docs/hooks.py]
exclude_docs: |
  *.py
  __pycache__/

markdown_extensions:
  - l2m4m:LaTeX2MathMLExtension
  - tables
  - toc: {permalink: true, toc_depth: 3}
  - pymdownx.highlight
  - pymdownx.superfences
  - pymdownx.snippets: {check_paths: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            filters: ["!^_"]
            heading_level: 3
            line_length: 80
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_labels: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

validation:
  anchors: warn
  omitted_files: warn

nav:
  - Start:
      - index.md
      - from-pyg.md
  - Compose a network:
      - geometries.md
      - layers.md
  - Extend the library:
      - extending.md
      - templates.md
      - testing.md
  - Embed a hierarchy:
      - embeddings.md
  - Train on your files:
      - files.md
      - tasks.md
      - links.md
      - saved-models.md
  - Scale up:
      - large-graphs.md
      - gpu.md
  - Measurements:
      - speed.md
      - precision.md
      - results.md
  - Reference:
      - commands.md
      - API:
          - api/geometry.md
          - api/nn.md
          - api/models.md
          - api/testing.md
          - api/data.md
          - api/tasks.md
          - api/plot.md
      - mathematics.md
      - changelog.md
  - Development:
      - contributing.md
      - architecture.md
