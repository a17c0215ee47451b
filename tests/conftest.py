import os
from pathlib import Path

import pytest


@pytest.fixture
def reference_data():
    """The folder of reference data sets named by PMM_DATA; they may not be redistributed."""
    folder = os.environ.get("PMM_DATA")
    if not folder:
        pytest.skip("set PMM_DATA to the folder of reference data sets")
    return Path(folder)
