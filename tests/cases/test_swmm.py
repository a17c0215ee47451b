from argparse import Namespace

import numpy as np
import pandas as pd
import pytest

import pymc_multilevel as pmm
from pymc_multilevel.cases import _swmm_engine, swmm

pytest.importorskip("pyswmm")

#: One subcatchment that drains through a channel, in two storms.
MODEL = """
[OPTIONS]
FLOW_UNITS CMS
INFILTRATION {infiltration}
FLOW_ROUTING DYNWAVE
START_DATE 01/01/2020
END_DATE 01/01/2020
END_TIME 08:00:00
REPORT_STEP 00:10:00
WET_STEP 00:01:00
ROUTING_STEP 20
VARIABLE_STEP 0
MAX_TRIALS 8
[RAINGAGES]
gauge INTENSITY 1:00 1.0 FILE "rain data.txt" gauge MM
[SUBCATCHMENTS]
field gauge inlet 20 {imperviousness} {width} 1 0 ; 20 ha
[SUBAREAS]
field 0.015 0.1 0 0 100 OUTLET
[INFILTRATION]
field {soil}
[JUNCTIONS]
inlet 10 4 0.05 0 0
[OUTFALLS]
river 9 FREE NO
[CONDUITS]
channel inlet river 400 {roughness} 0 0 0 0
[XSECTIONS]
channel RECT_OPEN 4 2 0 0 1
[DWF]
inlet FLOW 0.05
[REPORT]
NODES ALL
"""
GIVEN = {"imperviousness": 50, "width": 300, "roughness": 0.02}
GIVEN |= {"infiltration": "HORTON", "soil": "200 200 4 7 0"}


def write(folder, depths=(1.0,) * 48, factors=("roughness",), **changes):
    folder.mkdir()
    (folder / "Town.INP").write_text(MODEL.format(**GIVEN | changes))
    (folder / "rain data.txt").write_text("gauge 2020 1 1 0 0 20\ngauge 2020 1 1 4 0 35\n")
    table = pd.DataFrame({"node": "inlet", "depth_obs_m": depths})
    table.to_csv(folder / "observed_depth.csv", index=False)
    return swmm.engine(folder, swmm.read_depths(folder), factors)


def test_the_factors_act_as_an_edit_of_the_file_would(tmp_path):
    soil = {"infiltration": "CURVE_NUMBER", "soil": "80 0 7", "factors": _swmm_engine.FACTORS}
    scaled = write(tmp_path / "given", **soil)(
        width=2, imperviousness=3, retention=4, roughness=1.5
    )
    soil["soil"] = "50 0 7"  # retention is in proportion to 100 / CN - 1
    edited = write(tmp_path / "edited", width=600, imperviousness=75, roughness=0.03, **soil)
    assert np.ptp(scaled) > 0.3
    np.testing.assert_allclose(scaled, edited(1, 1, 1, 1), rtol=1e-6)
    survey = "[TRANSECTS]\nNC 0.1 0.2 0.4\nX1 ford 3 0 0\n"
    assert _swmm_engine.scale(survey, {"roughness": 2}) == survey.replace("1 0.2 0.4", "2 0.4 0.8")


def test_a_folder_that_will_not_do_is_refused(tmp_path):
    with pytest.raises(FileNotFoundError, match="observed_depth"):
        swmm.read_depths(tmp_path)
    with pytest.raises(ValueError, match="both halves"):
        write(tmp_path / "early", [1.0] * 10 + [np.nan] * 38)
    broken = write(tmp_path / "broken", infiltration="SPONGE")
    broken.directory = tmp_path
    with pytest.raises(pmm.SimulationFailed, match="ERROR 200"):
        broken(1)
    with pytest.raises(ValueError, match="no curve numbers"):
        write(tmp_path / "horton", factors=["retention"])


def test_the_model_as_given_has_the_known_efficiency(reference_data):
    folder = reference_data / "swmm-sao-carlos"
    table = swmm.read_depths(folder)
    table["given"] = swmm.engine(folder, table, ["width"])(1)
    found = {node: swmm.efficiency(rows, "given") for node, rows in table.groupby("node")}
    assert found == pytest.approx(
        {"N-3": 0.627, "N-32": 0.616, "N-29": 0.453, "N-6": 0.064}, abs=0.01
    )


def test_the_calibration_finds_a_factor(tmp_path):
    depths = write(tmp_path / "true")(roughness=1.3) + np.random.default_rng(1).normal(0, 0.003, 48)
    write(tmp_path / "town", depths)
    options = {
        "draws": 200,
        "chains": 2,
        "seed": 1,
        "workers": 2,
        "tolerance": 0.1,
        "max_runs": 400,
    }
    options["factors"] = ["roughness"]
    outcome = swmm.run(Namespace(folder=tmp_path / "town", output=tmp_path, store=None, **options))
    draws = outcome.idata["posterior"]["roughness"].values
    assert abs(draws.mean() - 1.3) < 4 * draws.std() < 0.3
    stored = len(pmm.Store(tmp_path / "swmm.sqlite").table())
    assert 0 <= outcome.runs - stored <= 3  # those that check that SWMM repeats itself
    given, calibrated = outcome.findings.splitlines()[2].split(": ")[1].split(" -> ")
    assert float(given) < 0.99 < float(calibrated)
