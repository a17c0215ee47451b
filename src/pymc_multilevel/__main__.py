"""The command line: ``python -m pymc_multilevel CASE``."""

import argparse
import importlib
import pkgutil
import time
from collections.abc import Sequence
from pathlib import Path

import arviz as az

from . import cases


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a case, print its posterior and save its figure and draws; or list the cases."""
    parser = _parser()
    options = parser.parse_args(arguments)
    if options.case is None:
        parser.print_help()
        return
    try:
        options.output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"cannot make the folder {options.output} ({error.strerror}); change --output")
    start = time.perf_counter()
    outcome: cases.Outcome = options.run(options)
    summary = az.summary(outcome.idata, var_names=list(outcome.variables), round_to="none")
    shown = summary.drop(columns=["mcse_mean", "mcse_sd"]).astype(float)
    print(shown.to_string(float_format="{:.4g}".format))
    if outcome.findings:
        print(f"\n{outcome.findings}")
    print(f"\nSimulator runs: {outcome.runs:,}, in {time.perf_counter() - start:.0f} s")
    figure, draws = (options.output / f"{options.case}{suffix}" for suffix in (".png", ".nc"))
    outcome.figure.savefig(figure, dpi=150)
    outcome.idata.to_netcdf(str(draws))
    print(f"Saved {figure} and {draws}")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m pymc_multilevel", description="Run a worked case.")
    commands = parser.add_subparsers(dest="case", metavar="CASE", title="cases")
    for found in pkgutil.iter_modules(cases.__path__):
        if found.name.startswith("_"):
            continue
        case = importlib.import_module(f"{cases.__name__}.{found.name}")
        summary = str(case.__doc__).splitlines()[0]
        command = commands.add_parser(
            found.name, help=summary.replace("%", "%%"), description=summary
        )
        command.add_argument("--draws", type=int, default=1000, help="draws per chain")
        command.add_argument("--chains", type=int, default=4)
        command.add_argument("--seed", type=int, default=1)
        command.add_argument("--output", type=Path, default=Path(), help="folder for the results")
        command.set_defaults(run=case.run)
        if hasattr(case, "add_arguments"):
            case.add_arguments(command)
    return parser


if __name__ == "__main__":
    main()
