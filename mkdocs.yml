site_name: mpjax
site_description: Mixed precision for JAX, Flax and optax from one compute/storage string.
use_directory_urls: false # So that site/index.html works from disk, with no server.
exclude_docs: |
  *.py
  __pycache__/

nav:
  - index.md
  - Guides:
      - models.md
      - optimizer.md
      - memory.md
      - checkpoints.md
      - recipes.md
      - troubleshooting.md
  - Results:
      - examples.md
      - benchmarks.md
  - Reference:
      - policies.md
      - autocast.md
      - stored-formats.md
      - api.md
  - Contributing:
      - architecture.md

theme:
  name: material
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            annotations_path: source
            docstring_options: { returns_multiple_items: false, returns_named_value: false }
            docstring_section_style: list
            extensions: [docs/docstrings.py]
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_source: false

watch: [mpjax]
