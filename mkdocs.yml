site_name: conceptwatch
theme:
  name: readthedocs
  highlightjs: false
nav:
  - First run: index.md
  - Reading the dashboard: dashboard.md
  - What to do about an alert: alerts.md
  - Removing a bias: debiasing.md
  - Cost: cost.md
  - Your own model or batch: models.md
  - Without a Trainer: functions.md
  - Methods: methods.md
  - Measured figures: figures.md
  - Stored files: formats.md
  - API reference: api.md
  - Troubleshooting: troubleshooting.md
validation:
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            merge_init_into_class: true
            heading_level: 3
            docstring_options:
              warn_missing_types: false
