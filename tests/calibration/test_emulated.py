"""The calibration trial of sample_emulated, on a few data sets."""

from functools import partial

import calibration_emulated
import ranks


def test_the_truth_ranks_evenly():
    assert ranks.rank(partial(calibration_emulated.trial, draws=24), 4).calibrated
