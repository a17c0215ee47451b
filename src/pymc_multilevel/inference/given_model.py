"""The ``model`` argument of the public functions."""

from typing import Any

import pymc as pm


def given_model(model: Any) -> pm.Model:
    """The model given, or else that of the enclosing ``with`` block."""
    found = pm.Model.get_context(error_if_none=False) if model is None else model
    if not isinstance(found, pm.Model):
        what = "is missing" if found is None else f"is a {type(found).__name__}"
        raise TypeError(
            f"`model` {what}. Give a PyMC model, such as `model=template.build(table)`, or call "
            "this inside `with model:`."
        )
    return found
