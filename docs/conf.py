import jobqueue

project = "jobqueue"
release = jobqueue.__version__
extensions = ["sphinx.ext.autodoc", "sphinx.ext.napoleon"]
exclude_patterns = ["_build"]
default_role = "literal"
autodoc_member_order = "bysource"
autodoc_typehints = "none"
html_theme_options = {"page_width": "1100px"}
