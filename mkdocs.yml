# The manual. `mkdocs build` writes it to site/, and needs the extra `docs`.
site_name: jaxdrift
site_description: A differentiable simulator of on-line learning under concept drift
strict: true
use_directory_urls: false # so that the pages open from disk too
exclude_docs: tools/
validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn

theme:
  name: material
  font: false # which would come from the network
  icon:
    logo: material/chart-bell-curve-cumulative
  features: [content.code.copy, navigation.footer, search.highlight]
extra_css: [assets/site.css]
extra:
  polyfills: [assets/iframe-worker.js]

hooks: [docs/tools/hooks.py]
plugins:
  - search
  - offline
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/tools/docstrings.py]
            force_inspection: true # a verb's signature is not that of its source
            docstring_style: null
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            separate_signature: true
            line_length: 76
            merge_init_into_class: true
            members: false
            members_order: source

markdown_extensions:
  - tables
  - pymdownx.highlight: { pygments_lang_class: true }
  - pymdownx.superfences
  - pymdownx.arithmatex: { generic: true }
  - toc:
      permalink: true
      toc_depth: 3
      slugify: !!python/object/apply:pymdownx.slugs.slugify { kwds: { case: lower } }

nav:
  - index.md
  - Guide:
      - guide/first-figure.md
      - guide/model.md
      - guide/curves.md
      - guide/runs.md
      - guide/changing-worlds.md
      - guide/tuning.md
      - guide/data.md
      - guide/learner.md
  - Recipes:
      - recipes/optimizers.md
      - recipes/phase-diagram.md
      - recipes/plateau-length.md
      - recipes/forgetting.md
      - recipes/overfitting.md
      - recipes/schedule.md
      - recipes/cluster.md
  - equations.md
  - limits.md
  - Reference:
      - reference/models.md
      - reference/verbs.md
      - reference/results.md
      - reference/plots.md
      - reference/own-code.md
  - Appendices:
      - Methods and accuracy:
          - appendix/accuracy.md
          - appendix/theory.md
          - appendix/branches.md
          - appendix/simulation.md
          - appendix/jumps.md
          - appendix/tuning.md
          - appendix/fit.md
      - Models in full:
          - appendix/learners.md
          - appendix/optimizers.md
          - appendix/schedules.md
          - appendix/worlds.md
          - appendix/real-inputs.md
          - appendix/streams.md
          - appendix/own-learner.md
          - appendix/own-parts.md
      - appendix/files.md
      - appendix/scale.md
      - appendix/studies.md
      - appendix/performance.md
  - changelog.md
  - architecture.md
