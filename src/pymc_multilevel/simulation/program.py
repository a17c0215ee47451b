"""``Program``: an executable as a function."""

import os
import shutil
import signal
import stat
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import SimulationFailed
from .deck import Formats, placeholders
from .fingerprint import Contents
from .outcome import CutShort, ProgramFailed
from .processes import STDERR, STDOUT, run_command
from .signature import Parameters, named_inputs, suggest

PathLike = str | os.PathLike[str]

#: How much of stderr a message shows, in bytes.
_TAIL = 2000
#: With fewer bytes left on the disk, a failure is not put down to the inputs.
_ROOM = 2**20
_SCRIPTS = {".py", ".sh", ".m", ".jl", ".r", ".pl", ".tcl", ".jar", ".js", ".lua", ".rb", ".edp"}
#: What a user, a scheduler or a lack of memory ends a process with.
_FROM_OUTSIDE = {
    getattr(signal, name, signal.SIGTERM) for name in ("SIGKILL", "SIGTERM", "SIGINT", "SIGHUP")
}

_reading = threading.RLock()


class Program:
    """An executable with input templates, as a function to put inside a `ForwardModel`.

    Each run gets a new folder, with the files copied and the templates filled in. The command
    runs there, without a shell, and ``read`` collects the result. A non-zero exit, a time-out or
    a missing output file is a failed run, and its folder is kept.

    A placeholder ``{{name}}``, in a template or an argument, stands for the input of that name,
    and ``{{name[0]}}`` for one element. A whole array is written with spaces, a row to a line.

    Parameters
    ----------
    command : list of str or Path
        The executable and its arguments. Relative paths in the arguments are in the run's folder.
    read : callable
        Takes the run's folder as a ``Path``, and returns the outputs. What the program printed
        is in ``stdout.txt`` and ``stderr.txt``. Any further parameters are inputs, by name.
    templates : dict or list of paths, optional
        For each file name in the run's folder, its text or the ``Path`` of a file with the text.
        Files given in a list keep their names.
    files : list of paths, optional
        Files and folders to copy into the run's folder.
    inputs : list of str, optional
        The order of the inputs, for calls by position and for a signature. By default it is that
        of their first appearance: in the command, the templates and ``read``.
    format : str or dict, optional
        The format of real numbers, such as ``".6e"`` or ``"10.4f"``, or a format by input name.
        Difference steps allow for the rounding. By default no digit is lost.
    timeout : float, optional
        The seconds after which a run is ended, together with every process that it started.
    retries : int
        How often a failed run is tried again.
    directory : str or Path, optional
        Where the runs' folders are made. By default, in the system's temporary folder.
    env : dict, optional
        Environment variables to add.
    keep : bool
        Keep the folders of successful runs too.

    Examples
    --------
    >>> import sys, pymc_multilevel as pmm
    >>> solver = "k, load = map(float, open('spring.txt').read().split()); print(load / k)"
    >>> program = pmm.Program(
    ...     [sys.executable, "-c", solver],
    ...     templates={"spring.txt": "{{stiffness}} {{load}}"},
    ...     read=lambda folder: float((folder / "stdout.txt").read_text()),
    ...     timeout=60,
    ... )
    >>> pmm.ForwardModel(program)(stiffness=[2.0, 4.0], load=1.0)
    array([0.5 , 0.25])
    """

    runs_elsewhere = True

    def __init__(
        self,
        command: Sequence[PathLike],
        *,
        read: Callable[..., Any],
        templates: Mapping[str, PathLike] | Sequence[PathLike] = (),
        files: Sequence[PathLike] = (),
        inputs: Sequence[str] | None = None,
        format: str | Mapping[str, str] | None = None,
        timeout: float | None = None,
        retries: int = 0,
        directory: PathLike | None = None,
        env: Mapping[str, str] | None = None,
        keep: bool = False,
    ) -> None:
        if isinstance(command, str | bytes | os.PathLike) or not len(command):
            raise TypeError(
                f"The command is {command!r}. No shell splits it, so give a list, as in "
                "['solver', '--input', 'beam.inp']."
            )
        if not callable(read):
            raise TypeError(f"`read` is {read!r}. Give a function of the run's folder.")
        check_limits(timeout, retries)
        self.read, self.timeout, self.retries, self.keep = read, timeout, retries, keep
        self.directory = None if directory is None else Path(directory).absolute()
        self.env = {name: str(value) for name, value in (env or {}).items()}
        self.files, self.formats = _by_name(files), Formats(format)
        self.templates = _templates(templates)
        #: Text may hold placeholders; a Path is passed as it is.
        self.arguments = [x if isinstance(x, os.PathLike) else str(x) for x in command[1:]]
        self.executable = self._locate(os.fspath(command[0]))
        self.__name__ = self.executable.name
        self._read_inputs = Parameters.of(read).required[1:]
        self.inputs = tuple(self._names(inputs))
        self.__signature__ = named_inputs(self.inputs)
        self.refuse_to_copy(self.directory, "`directory`")

    def __repr__(self) -> str:
        return f"Program({self.__name__}, inputs={list(self.inputs)})"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Make one run. If it fails, raise `SimulationFailed` with its folder and its stderr."""
        inputs = self.__signature__.bind(*args, **kwargs).arguments
        for _ in range(self.retries):
            try:
                return self._attempt(inputs)
            except SimulationFailed:
                continue
        return self._attempt(inputs)

    def fingerprint_parts(self) -> list[Any]:
        """What the answers depend on. Time limits, retries and folders are not among it."""
        executable = self.executable
        arguments = [Contents(Path(x)) if _is_script(x) else os.fspath(x) for x in self.arguments]
        sources = [*self.templates.items(), *self.files.items()]
        return [
            [executable.name, Contents(executable) if executable.is_absolute() else None],
            [(name, x if isinstance(x, str) else Contents(x)) for name, x in sources],
            [arguments, self.env, self.formats.default, self.formats.by_name, self.read],
        ]

    def refuse_to_copy(self, path: Path | None, what: str) -> None:
        """Check that something which changes with every run is not among the files."""
        for source in self.files.values():
            if path is not None and path.resolve().is_relative_to(source.resolve()):
                raise ValueError(f"{what} is in {source}, which each run copies. Move it out.")

    def _attempt(self, inputs: Mapping[str, Any]) -> Any:
        if self.directory is not None:
            self.directory.mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix="pmm-run-", dir=self.directory))
        try:
            self._prepare(folder, inputs)
            arguments = [
                self.formats.fill(x, inputs) if isinstance(x, str) else os.fspath(x)
                for x in self.arguments
            ]
            command = [str(folder / self.executable), *arguments]
            status = run_command(command, folder, self.env, self.timeout)
        except BaseException:
            _remove(folder)
            raise
        if status is None:
            raise self._failure(CutShort, f"timed out after {self.timeout:g} s", folder)
        if status:
            # A shell script passes on the signal that ended its solver as 128 and the number.
            kind = CutShort if {-status, status - 128} & _FROM_OUTSIDE else ProgramFailed
            how = f"exited with status {status}" if status > 0 else f"died of signal {-status}"
            raise self._failure(kind, how, folder)
        result = self._collect(folder, inputs)
        if not self.keep:
            _remove(folder)
        return result

    def _prepare(self, folder: Path, inputs: Mapping[str, Any]) -> None:
        for name, source in self.files.items():
            (shutil.copytree if source.is_dir() else shutil.copy)(source, folder / name)
        _make_writable(folder)
        for name, template in self.templates.items():
            text, target = self.formats.fill(_text(template), inputs), folder / name
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(text.encode(errors="surrogateescape"))
            if name == self.executable.as_posix():
                target.chmod(stat.S_IRWXU)

    def _collect(self, folder: Path, inputs: Mapping[str, Any]) -> Any:
        try:
            with _reading:
                result = self.read(folder, **{name: inputs[name] for name in self._read_inputs})
        except (FileNotFoundError, SimulationFailed) as error:
            raise self._failure(ProgramFailed, f"left no output ({error})", folder) from error
        except Exception as error:
            raise RuntimeError(
                f"`read` raised {type(error).__name__}: {error}. {_evidence(folder)}"
            ) from error
        if not _is_finite(result):
            raise self._failure(ProgramFailed, "gave an output that is not finite", folder)
        return result

    def _failure(self, kind: type[ProgramFailed], what: str, folder: Path) -> Exception:
        message = f"{self.__name__} {what}. {_evidence(folder)}"
        if shutil.disk_usage(folder).free < _ROOM:
            return OSError(f"The disk is full; make room, or set `directory`. {message}")
        return kind(message)

    def _locate(self, name: str) -> Path:
        """The executable: within the run's folder if it is copied there, or else absolute."""
        path = Path(name)
        if path.as_posix() in self.templates or (path.parts and path.parts[0] in self.files):
            return path
        if found := shutil.which(name, path=self.env.get("PATH")):
            return Path(found).absolute()
        raise FileNotFoundError(
            f"There is no executable {name!r}. Give its full path, and check that it may be run. "
            "Its arguments are further items of the list."
        )

    def _names(self, given: Sequence[str] | None) -> list[str]:
        texts = [x for x in self.arguments if isinstance(x, str)]
        texts += map(_text, self.templates.values())
        found = [name for text in texts for name in placeholders(text)]
        used = list(dict.fromkeys([*found, *self._read_inputs]))
        if not used:
            raise ValueError(
                "The program has no inputs. Mark their places in its templates or arguments "
                "with double braces, as in 'modulus = {{E}}'."
            )
        if given is not None and sorted(given) != sorted(used):
            raise ValueError(f"`inputs` is {given!r}, but the placeholders are {used}.")
        for name in self.formats.by_name:
            if name not in found:
                raise ValueError(f"`format` names {name!r}. {suggest(name, found, 'inputs')}")
        return list(given or used)


def check_limits(timeout: float | None, retries: int) -> None:
    if timeout is not None and not timeout > 0:
        raise ValueError(f"`timeout` is {timeout!r}. Give a number of seconds above 0, or None.")
    if retries not in range(1001):
        raise ValueError(f"`retries` is {retries!r}. Give a whole number from 0 to 1000.")


def _by_name(paths: Any) -> dict[str, Path]:
    named: dict[str, Path] = {}
    for given in [paths] if isinstance(paths, str | os.PathLike) else paths:
        path = _existing(given)
        if named.setdefault(path.name, path) != path:
            raise ValueError(f"Two files are named {path.name!r}. Copy their folders instead.")
    return named


def _existing(given: PathLike) -> Path:
    path = Path(os.path.abspath(given))
    if not path.exists():
        raise FileNotFoundError(f"The program needs {path}, which does not exist.")
    return path


def _templates(given: Any) -> dict[str, str | Path]:
    templates: dict[str, str | Path] = {}
    for name, source in (given if isinstance(given, Mapping) else _by_name(given)).items():
        path = Path(name)
        if path.anchor or ".." in path.parts or path.as_posix() in (".", STDOUT, STDERR):
            raise ValueError(
                f"A template cannot be named {name!r}. Name a file in the run's folder."
            )
        if isinstance(source, str) and not placeholders(source) and os.path.isfile(source):
            source = Path(source)
        templates[path.as_posix()] = source if isinstance(source, str) else _existing(source)
    return templates


def _text(source: str | Path) -> str:
    # Through bytes, so that line ends and an old solver's encoding stay as they are.
    return (
        source if isinstance(source, str) else source.read_bytes().decode(errors="surrogateescape")
    )


def _is_script(argument: PathLike) -> bool:
    """Whether an argument is code. Any other file might be a log, which grows with every run."""
    if not (os.path.isabs(argument) and os.path.isfile(argument)):
        return False
    return Path(argument).suffix.lower() in _SCRIPTS or os.access(argument, os.X_OK)


def _is_finite(result: Any) -> bool:
    if isinstance(result, Mapping | tuple):
        # A dict may hold more than the outputs, so only what is wholly without answer counts.
        parts = list(result.values() if isinstance(result, Mapping) else result)
        return not parts or any(map(_is_finite, parts))
    try:
        return result is None or bool(np.isfinite(np.asarray(result, float)).all())
    except (TypeError, ValueError):  # the ForwardModel says what is wrong with it
        return True


def _evidence(folder: Path) -> str:
    for name in (STDERR, STDOUT):
        if (folder / name).is_file() and (size := (folder / name).stat().st_size):
            with (folder / name).open("rb") as file:
                file.seek(max(size - _TAIL, 0))
                tail = file.read(_TAIL).decode(errors="replace").strip()
            return f"Its folder is kept: {folder}\nThe end of {name}:\n{tail}"
    return f"It printed nothing. Its folder is kept: {folder}"


def _make_writable(folder: Path) -> None:
    for path in folder.rglob("*"):
        if not path.is_symlink():
            path.chmod(path.stat().st_mode | stat.S_IWUSR)


def _remove(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
