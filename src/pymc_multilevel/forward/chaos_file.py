"""The NetCDF format of a surrogate. Files of every earlier version must stay readable."""

import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from ..numerics.expansion import Expansion
from ..numerics.marginals import Warp

FORMAT = "pymc_multilevel.Chaos"
VERSION = 1

_DIMS = {
    "warps": ("input", "warp"),
    "recurrences": ("input", "recurrence", "degree"),
    "indices": ("term", "input"),
    "coefficients": ("term", "component"),
    "loadings": ("component", "output"),
    "offset": ("output",),
}
_FIGURES = {"loo_error": float, "training_runs": int, "failed_runs": int}


def write(path: str | os.PathLike[str], fields: Mapping[str, Any]) -> None:
    """Save the fields of a `Chaos`. A file that is there is replaced only by a complete one."""
    variables = {name: (dims, getattr(fields["expansion"], name)) for name, dims in _DIMS.items()}
    dataset = xr.Dataset(
        variables | {"loo_errors": (("output",), np.ravel(fields["loo_errors"]))},
        coords={"input": list(fields["names"]), "warp": list(Warp._fields)},
        attrs={"format": FORMAT, "format_version": VERSION}
        | {"output_ndim": len(fields["output_shape"])}
        | {name: fields[name] for name in _FIGURES},
    )
    target = Path(path)
    if not target.parent.is_dir():
        raise FileNotFoundError(f"There is no folder {str(target.parent)!r}. Create it first.")
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        draft = Path(folder, target.name)
        dataset.to_netcdf(draft, engine="h5netcdf")
        draft.replace(target)


def read(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The fields of a `Chaos`, from a file."""
    foreign = f"{str(path)!r} is not a surrogate, or is damaged. Give a file from Chaos.save."
    with open(path, "rb") as file:
        try:
            dataset = xr.load_dataset(file, engine="h5netcdf")
        except (OSError, ValueError) as error:
            raise ValueError(foreign) from error
    if dataset.attrs.get("format") != FORMAT:
        raise ValueError(foreign)
    if (version := dataset.attrs.get("format_version", 0)) > VERSION:
        raise ValueError(
            f"{str(path)!r} has format version {version}, and this release reads up to {VERSION}. "
            "Upgrade pymc_multilevel."
        )
    try:
        arrays = {name: dataset[name].transpose(*dims).values for name, dims in _DIMS.items()}
        fields = {name: kind(dataset.attrs[name]) for name, kind in _FIGURES.items()} | {
            "expansion": Expansion(**arrays),
            "names": tuple(map(str, dataset["input"].values)),
            "output_shape": arrays["offset"].shape[: dataset.attrs["output_ndim"]],
            "loo_errors": dataset["loo_errors"].values,
        }
    except (KeyError, ValueError) as error:
        raise ValueError(foreign) from error
    return fields
