# `nox -s docs` builds the site. Neither the build nor the pages load anything from the network.
site_name: Jianmu
docs_dir: ..
site_dir: ../../site
exclude_docs: /tools/
use_directory_urls: false # So that the site also works when opened from a folder.
hooks: [site_pages.py]

theme:
  name: readthedocs
  highlightjs: false # It would come from a CDN. Pygments colours the code instead.
  navigation_depth: 3

markdown_extensions:
  - codehilite: { noclasses: true, guess_lang: false }
  - toc: { permalink: true, toc_depth: 3 }

validation:
  anchors: warn
