site_name: video-opd
site_description: Teach a video language model when things happen, by on-policy distillation.
exclude_docs: "*.py"

theme:
  name: readthedocs
  highlightjs: false # so that the site loads nothing from another host

markdown_extensions:
  - toc:
      permalink: true

# With --strict, a broken link or a page that is missing from `nav` fails the build.
validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn

nav:
  - index.md
  - concepts.md
  - Guides:
      - guides/archive.md
      - guides/reviewing.md
      - guides/data.md
      - guides/training.md
      - guides/predicting.md
      - guides/scaling.md
  - paper.md
  - benchmarks.md
  - architecture.md
  - Reference:
      - reference/settings.md
      - reference/python.md
      - reference/plugins.md
      - reference/annotations.md
      - reference/videos.md
      - reference/models.md
      - reference/methods.md
      - reference/teachers.md
      - reference/selection.md
      - reference/runs.md
      - reference/archive.md
      - reference/review.md
      - reference/search.md
      - reference/server.md
      - reference/scores.md
      - reference/limits.md
