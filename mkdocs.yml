site_name: logitpack
site_description: Scores text with language models, in PyTorch or on AWS Inferentia2.

nav:
  - Getting started: index.md
  - Score text:
      - From Python: api.md
      - Embed, rerank and classify: encoders.md
      - In files: files.md
      - Recipes: recipes.md
      - On several machines: ray.md
  - Evaluate, serve and migrate:
      - lm-eval and lighteval: lm-eval.md
      - The server: server.md
      - Its clients: clients.md
      - Decisions: decisions.md
      - Migrating: migrating.md
  - Choose a checkpoint:
      - Models: models.md
      - Quantisation: quantization.md
  - Use Inferentia2:
      - Setting up: inferentia.md
      - Planning: planning.md
      - Compiling: compiling.md
  - Look up:
      - API reference: reference.md
      - Performance: performance.md
      - Changelog: changelog.md
  - Work on logitpack:
      - Design: design.md
      - Contributing: contributing.md

strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # Web fonts would come from another site.
  features:
    - content.code.copy
    - navigation.footer
    - navigation.sections
    - toc.follow

extra_css: [style.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.snippets:
      base_path: !relative $config_dir
      check_paths: true
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [runtime]
          options:
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 3
            inherited_members: true
            line_length: 90
            members_order: source
            separate_signature: true
            show_attribute_values: false
            show_bases: false
            show_if_no_docstring: true
            show_labels: false
            show_overloads: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            show_symbol_type_heading: true
            signature_crossrefs: true
