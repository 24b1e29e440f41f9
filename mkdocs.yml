# `make docs` builds the site. It links the pages into build/pages as they lie in the repository, so
# that the same links work there and on GitHub.
site_name: torchxb
docs_dir: build/pages
site_dir: build/site
strict: true
exclude_docs: |
  __pycache__
  docs/*.py
validation:
  omitted_files: warn
  anchors: warn

theme:
  name: readthedocs
markdown_extensions: [pymdownx.superfences, tables, { toc: { permalink: true } }]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [., kernels]
          options:
            docstring_style: sphinx
            extensions: [docs/fenced_examples.py]
            filters: ["!^_", "^__(len|getitem|setitem)__$"]
            heading_level: 3
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            show_bases: false
            show_root_heading: true
            show_source: false

nav:
  - README.md
  - Training:
      - docs/sb3.md
      - docs/single-file.md
      - docs/torchrl.md
      - docs/migrating.md
  - Your own loop:
      - docs/tensor-buffer.md
      - docs/items.md
      - docs/episodes.md
      - docs/datasets.md
      - docs/recipes.md
      - docs/processes.md
  - Memory and speed:
      - docs/options.md
      - docs/devices.md
      - docs/disk.md
      - docs/ray.md
      - docs/profiling.md
      - docs/benchmarks.md
  - Reference:
      - docs/reference.md
      - docs/format.md
      - docs/architecture.md
      - CONTRIBUTING.md
      - CHANGELOG.md
