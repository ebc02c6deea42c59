site_name: sb3-per
nav:
  - index.md
  - tutorial.md
  - How-to:
      - migrating.md
      - algorithms.md
      - checkpoints.md
      - exact-resuming.md
      - command-line.md
      - loading.md
      - offline.md
      - demonstrations.md
      - recurrent.md
      - heads.md
      - masks.md
      - hindsight.md
      - rainbow.md
      - actors.md
      - episodes.md
      - ideas.md
  - Reference:
      - options.md
      - defaults.md
      - learner.md
      - reference.md
      - results.md
      - performance.md
      - file-format.md
      - architecture.md
theme:
  name: readthedocs
  highlightjs: false
validation:
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: sphinx
            docstring_options:
              warn_missing_types: false
            heading_level: 3
            members_order: source
            show_root_heading: true
            show_root_full_path: false
            show_source: false
