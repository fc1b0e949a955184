# `mkdocs build` writes the manual to site/, and `mkdocs serve` shows it.
site_name: metaopt
strict: true
use_directory_urls: false  # Pages then also open from the folder, though search needs a server.
hooks: [manual/site.py]
watch: [README.md, CHANGELOG.md, BUILD_NOTES.md, metaopt]

nav:
  - Overview: index.md
  - Tutorial: tutorial.md
  - Guides:
      - guides/rank-a-memory.md
      - guides/own-task.md
      - guides/score-a-model.md
      - guides/recorded-choices.md
      - guides/train-a-controller.md
      - guides/papers.md
      - guides/analyse.md
      - guides/clusters.md
      - guides/export.md
      - guides/extend.md
  - Reference:
      - reference/tasks.md
      - reference/learners.md
      - reference/settings.md
      - reference/commands.md
      - reference/api.md
      - reference/files.md
      - reference/run-folder.md
      - reference/gaps.md
      - reference/bounds.md
      - reference/glossary.md
  - Results:
      - results/index.md
      - results/meta-training.md
      - results/sequence-models.md
      - results/memory-benchmarks.md
      - results/linear-systems.md
      - results/control.md
      - results/performance.md
  - Project:
      - changelog.md
      - build-notes.md
not_in_nav: /source/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # Nothing is fetched from elsewhere.
  features: [navigation.sections, navigation.footer, content.code.copy, search.highlight]
extra_css: [style.css]

markdown_extensions:
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [manual/docstrings.py]
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_bases: false
            show_labels: false
            separate_signature: true
            merge_init_into_class: true
            members_order: source
            filters:  # What the page shows is promised to users, so it leaves out our plumbing.
              - "!^_"
              - "!^(known|params_in|from_json|from_numbers|curve_measure|numbers|parts_of)$"
              - "!^(readable|states_discount|shows_observations|with_inputs|quadrature)$"
              - "!^(cache_size|detached|with_normaliser|with_scaled_logits|unroll_symbols)$"
            docstring_section_style: list
            docstring_options: { warn_missing_types: false, returns_multiple_items: false }
