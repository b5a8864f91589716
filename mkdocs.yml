# `make docs` builds the manual into build/site. Paths are those of the repository, since
# docs/site_hooks.py gives the site the same folders.
site_name: Shoal
site_description: Distributed training of sparse models, where the layout is not a hyperparameter
site_dir: build/site
use_directory_urls: false
strict: true
hooks: [docs/site_hooks.py]
watch: [README.md, CHANGELOG.md, CONTRIBUTING.md]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # The theme would fetch its fonts from Google.
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      primary: teal
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      primary: teal

extra_css: [docs/site.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      # GitHub's anchors, so that a link to a heading works in the repository too.
      slugify: !!python/object/apply:pymdownx.slugs.slugify { kwds: { case: lower } }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - Overview: README.md
  - Contents: docs/index.md
  - docs/install.md
  - Tutorials:
      - docs/tutorials/pretrain.md
      - docs/tutorials/tune.md
      - docs/tutorials/recommend.md
      - docs/tutorials/split.md
  - Guides:
      - Running:
          - docs/training.md
          - docs/runs.md
          - docs/datasets.md
          - docs/report.md
          - docs/faults.md
          - docs/files.md
      - Language models:
          - docs/gpt.md
          - docs/lm.md
          - docs/text.md
          - docs/tuning.md
          - docs/quantized.md
          - docs/generating.md
          - docs/rewards.md
          - docs/inference.md
      - Recommenders:
          - docs/rec.md
          - docs/ctr.md
          - docs/serving.md
          - docs/tables.md
      - Other models:
          - docs/ernie.md
          - docs/labelling.md
          - docs/fno.md
      - Scaling up:
          - docs/layouts.md
          - docs/plan.md
          - docs/devices.md
          - docs/gpus.md
          - docs/clusters.md
      - Your own code:
          - docs/python.md
          - docs/splitting.md
          - docs/moe.md
          - docs/complex.md
      - From other tools:
          - docs/trl.md
          - docs/paddle.md
  - Reference:
      - Options:
          - docs/reference/options.md
          - docs/reference/gpt.md
          - docs/reference/lm.md
          - docs/reference/ernie.md
          - docs/reference/ctr.md
          - docs/reference/rec.md
          - docs/reference/fno.md
          - docs/reference/commands.md
          - docs/reference/names.md
      - docs/reference/api.md
      - docs/formats.md
      - docs/benchmarks.md
      - CHANGELOG.md
  - Development:
      - CONTRIBUTING.md
      - docs/architecture.md
