site_name: rollstream
site_description: Fast, fault-tolerant collection of reinforcement-learning experience
use_directory_urls: false # so that the pages open from disk; only search needs a server
exclude_docs: |
  /mkdocs_hooks.py
  __pycache__/
hooks: [docs/mkdocs_hooks.py]
watch: [README.md, examples, rollstream]

theme:
  name: material
  font: false # the pages load nothing from other hosts
  features: [content.code.copy, navigation.footer, navigation.sections]
extra_css: [site.css]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            # Each package shows what its __all__ lists, wherever that is defined.
            filters: public
            extensions: [docs/mkdocs_hooks.py]
            inherited_members: true
            docstring_style: google
            docstring_section_style: list
            merge_init_into_class: true
            separate_signature: true
            show_if_no_docstring: true
            show_root_toc_entry: false
            show_signature_annotations: true
            show_source: false

nav:
  - Contents: index.md
  - About: repository/README.md
  - Tutorial: tutorial.md
  - How-to guides:
      - how-to/cleanrl.md
      - how-to/stable-baselines3.md
      - how-to/own-env.md
      - how-to/recurrent-policy.md
      - how-to/action-masks.md
      - how-to/self-play.md
      - how-to/atari.md
      - how-to/slow-or-crashing-simulator.md
      - how-to/offline-data.md
      - how-to/where-the-policy-runs.md
      - how-to/faster.md
      - repository/examples/README.md
  - Reference:
      - collectors.md
      - central.md
      - vector-envs.md
      - envs.md
      - native-envs.md
      - multi-agent.md
      - torch-envs.md
      - simulators.md
      - policies.md
      - compiling.md
      - devices.md
      - faults.md
      - distributed.md
      - training.md
      - networks.md
      - off-policy.md
      - trainer.md
      - checkpoints.md
      - replay.md
      - logging.md
      - datasets.md
      - cli.md
      - testing.md
      - from-torchrl.md
      - performance.md
      - architecture.md
  - API reference:
      - api/rollstream.md
      - api/envs.md
      - api/sb3.md
      - api/policies.md
      - api/training.md
      - api/replay.md
      - api/loggers.md
      - api/datasets.md
      - api/testing.md
