site_name: estimator-cls
site_dir: build/manual
use_directory_urls: false
theme:
  name: readthedocs
  highlightjs: false  # It would be loaded from another host.
  navigation_depth: 2
plugins: [search]
extra_css: [manual.css]
strict: true
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - index.md
  - tutorial.md
  - Guides:
      - data.md
      - labelling.md
      - training.md
      - inspection.md
      - decisions.md
      - trust.md
      - evaluation.md
      - validation.md
      - serving.md
      - retraining.md
      - small-models.md
      - gpu.md
      - notebooks.md
      - buckets.md
      - models.md
  - Reference:
      - commands.md
      - configuration.md
      - api.md
      - images.md
      - runtimes.md
      - faults.md
  - Background:
      - performance.md
      - architecture.md
      - migration.md
