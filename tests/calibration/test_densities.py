"""The calibration trials of PushForward and of the fits, on a few data sets."""

import pytest

import pymc_multilevel as pmm
from calibration_densities import Fitted, PushedForward
from ranks import rank


@pytest.mark.parametrize(
    ("options", "calibrated"),
    [({"method": "roots"}, True), ({"method": "kde"}, True), ({"bandwidth": 0.25}, False)],
)
def test_only_a_wide_bandwidth_fails(options, calibrated):
    options = options if calibrated else options | {"points": 256}
    assert rank(PushedForward(25, **options), 25).calibrated == calibrated


@pytest.mark.parametrize("method", [pmm.fit_spectral, pmm.fit_transport])
def test_fits_are_calibrated_and_refuse_nothing(method):
    """The fifth data set once made both run out of evaluations, on specks of mass far out."""
    assert rank(Fitted(method), 8).calibrated
