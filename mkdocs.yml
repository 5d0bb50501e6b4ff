site_name: crmpp
site_description: Completely random measures as NumPyro distributions
theme:
  name: material
  font: false
nav:
  - index.md
  - results.md
  - programs.md
  - priors.md
  - data.md
  - migrating.md
  - mathematics.md
  - scaling.md
  - benchmarks.md
  - architecture.md
  - api.md
markdown_extensions:
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            heading_level: 3
            members_order: source
            filters: ["!^_"]
validation:
  omitted_files: warn
  anchors: warn
