site_name: sb3-per
site_description: Prioritized, n-step, frame-stacked and compressed replay for Stable-Baselines3
use_directory_urls: false  # so that links work when the site is opened from disk
nav:
  - Start:
      - Home: index.md
      - tutorial.md
      - migrating.md
      - atari.md
  - Guides:
      - options.md
      - learner.md
      - rainbow.md
      - checkpoints.md
      - exact-resuming.md
      - command-line.md
      - offline.md
      - loading.md
      - demonstrations.md
      - episodes.md
      - masks.md
      - hindsight.md
      - recurrent.md
      - heads.md
      - actors.md
      - robot.md
      - algorithms.md
      - ideas.md
      - troubleshooting.md
  - Reference:
      - reference.md
      - results.md
      - performance.md
      - papers.md
      - file-format.md
      - architecture.md
theme:
  name: readthedocs
  custom_dir: docs/theme
  highlightjs: false  # it would come from the network
exclude_docs: /theme/
extra_css:
  - manual.css
hooks:
  - docs/theme/search_from_disk.py
validation:
  anchors: warn
  omitted_files: warn
markdown_extensions:
  - pymdownx.highlight:
      noclasses: true
      pygments_style: default
  - pymdownx.superfences
  - toc:
      permalink: true
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: sphinx
            docstring_options:
              warn_missing_types: false
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_labels: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false
