"""Build the manual with: python -m sphinx -W docs docs/_build"""

import logging
from importlib.metadata import version as installed_version

logging.basicConfig(level=logging.WARNING)  # or the theme's highlighter sets INFO for everyone

project = "pymc_multilevel"
release = installed_version("pymc-multilevel")

extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
exclude_patterns = ["_build", "**/.ipynb_checkpoints"]

myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3
nb_execution_mode = "off"  # notebooks/run.py saves the outputs

default_role = "py:obj"
add_module_names = False
toc_object_entries_show_parents = "hide"
autodoc_default_options = {"members": True, "special-members": "__call__"}
autodoc_member_order = "bysource"
autodoc_typehints = "none"  # the docstrings give types with their shapes
autodoc_preserve_defaults = True
napoleon_google_docstring = False
# As plain text: the words of a shape, such as (runs, inputs), are not links.
napoleon_use_param = False
napoleon_custom_sections = [("Attributes", "params_style")]
napoleon_use_rtype = False

html_theme = "furo"
html_title = f"{project} {release}"
html_show_copyright = False
html_copy_source = False
