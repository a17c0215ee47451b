import arviz as az
import numpy as np
import pytest

from pymc_multilevel.__main__ import main


def test_without_a_case_it_lists_them(capsys):
    main([])
    listing = capsys.readouterr().out
    assert "theophylline" in listing
    assert "beams" in listing


def test_an_unusable_output_folder_is_refused_before_sampling(tmp_path, capsys):
    (tmp_path / "file").touch()
    with pytest.raises(SystemExit):
        main(["theophylline", "--output", str(tmp_path / "file")])
    assert "change --output" in capsys.readouterr().err


def test_theophylline_covers_the_estimates_of_nlme(tmp_path, capsys):
    main(["theophylline", "--chains", "2", "--draws", "500", "--output", str(tmp_path)])
    assert "Simulator runs" in capsys.readouterr().out
    assert (tmp_path / "theophylline.png").read_bytes().startswith(b"\x89PNG")
    posterior = az.from_netcdf(tmp_path / "theophylline.nc")["posterior"]
    assert posterior["ka"].sel(subject=12).shape == (2, 500)
    # Maximum likelihood, from nlme 3.1-169.
    nlme = {"ke": np.exp(-2.455), "ka_mu": 0.466, "ka_sigma": 0.644, "Cl_mu": -3.227}
    for name, value in (nlme | {"Cl_sigma": 0.167, "conc_mg_per_l_sigma": 0.709}).items():
        low, high = np.quantile(posterior[name], [0.05, 0.95])
        assert low < value < high
