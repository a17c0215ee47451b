"""One run of EPA SWMM, as a program: scale a model, run it, and write its water depths.

python _swmm_engine.py MODEL.inp FACTOR=VALUE ... -- NODE ...
"""

import re
import sys
from collections.abc import Callable, Mapping
from pathlib import Path

Scaling = Callable[[float, float], float]


def _times(value: float, factor: float) -> float:
    return value * factor


def _odds_times(percent: float, factor: float) -> float:
    return 100 * percent * factor / (percent * factor + 100 - percent)


def _retention_times(curve_number: float, factor: float) -> float:
    return _odds_times(curve_number, 1 / factor)


#: For each factor, the sections that it acts on: which lines, which columns, and how.
FACTORS: dict[str, list[tuple[str, str, list[int], Scaling]]] = {
    "width": [("SUBCATCHMENTS", "", [5], _times)],
    "imperviousness": [("SUBCATCHMENTS", "", [4], _odds_times)],
    "retention": [("INFILTRATION", "", [1], _retention_times)],
    # A conduit with a surveyed cross-section takes its roughness from there.
    "roughness": [("CONDUITS", "", [4], _times), ("TRANSECTS", "NC", [1, 2, 3], _times)],
}

#: With the usual settings, depths jump by half a millimetre as a factor changes, and that is enough
#: to defeat an emulator. Later options override earlier ones.
CONVERGED = "[OPTIONS]\nHEAD_TOLERANCE 0.00001\nMAX_TRIALS 20\nSKIP_STEADY_STATE NO\n"


def scale(model: str, factors: Mapping[str, float]) -> str:
    """The text of a SWMM input file, with some of its columns scaled."""
    lines, section = model.splitlines(), ""
    for number, line in enumerate(lines):
        words = re.findall(r'"[^"]*"|\S+', line.partition(";")[0])
        if words and words[0].startswith("["):
            section = words[0].strip("[]").upper()
        elif words:
            for name, factor in factors.items():
                for where, start, columns, how in FACTORS[name]:
                    if where == section and start in ("", words[0].upper()):
                        for column in columns:
                            words[column] = repr(how(float(words[column]), factor))
                        lines[number] = " ".join(words)
    return "\n".join(lines) + "\n"


def main(source: str, *arguments: str) -> None:
    from pyswmm import NodeSeries, Output, Simulation

    cut = arguments.index("--")
    factors = {name: float(x) for name, x in (pair.split("=") for pair in arguments[:cut])}
    model = scale(Path(source).read_text("latin-1"), factors)
    Path("scaled.inp").write_text(model + CONVERGED, "latin-1")
    with Simulation("scaled.inp") as simulation:
        simulation.step_advance(10**9)
        for _ in simulation:
            pass
    with Output("scaled.out") as output:
        depths = [NodeSeries(output)[node].invert_depth.values() for node in arguments[cut + 1 :]]
        Path("depths.txt").write_text("\n".join(" ".join(map(repr, row)) for row in depths))


if __name__ == "__main__":
    main(*sys.argv[1:])
