# `nox -s docs` builds the site. Neither the build nor the pages load anything from the network.
site_name: Jianmu
docs_dir: ..
site_dir: ../../site
exclude_docs: /tools/
use_directory_urls: false # So that the site also works when opened from a folder.
hooks: [site_pages.py, api_pages.py]
extra_css: [reference/api.css]

theme:
  name: readthedocs
  highlightjs: false # It would come from a CDN. Pygments colours the code instead.
  navigation_depth: 3

plugins:
  - search
  - autorefs: { link_titles: false }
  - mkdocstrings:
      handlers:
        python:
          paths: [../.., ../../plugins/*]
          options: # api_pages.py chooses the names, and each class's members.
            allow_inspection: false # The source is read, and never imported.
            docstring_options: { warn_missing_types: false }
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_if_no_docstring: true
            group_by_category: false
            separate_signature: true
            overloads_only: true
            show_signature_annotations: true
            signature_crossrefs: true
            line_length: 88

markdown_extensions:
  - codehilite: { noclasses: true, guess_lang: false }
  - toc: { permalink: true, toc_depth: 3 }

validation:
  anchors: warn
