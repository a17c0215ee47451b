"""The calibration trials of templates, on a few data sets."""

from functools import partial

import pytest

import calibration_templates as trials
import ranks
import reused_nuts

# The C backend compiles the several forms of the model in a third of numba's time.
SAMPLER = partial(reused_nuts.sample, draws=400, tune=150, mode="CVM")


@pytest.mark.parametrize(
    ("trial", "calibrated"), [(trials.nuts, True), (trials.update, True), (trials.wrong, False)]
)
def test_only_the_wrong_likelihood_fails(trial, calibrated):
    assert ranks.rank(partial(trial, sampler=SAMPLER), 6).calibrated == calibrated
