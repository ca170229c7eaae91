"""One command's flags, its help page, and the translation of errors to exit statuses."""

import contextlib
import io
import itertools
import os
import re
import shlex
import signal
import sys
import textwrap
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

from absl import flags

from estimator_cls.config import Config, load_config
from estimator_cls.config.loading import flatten
from estimator_cls.config.section import LARGEST_INTEGER
from estimator_cls.errors import ChoiceError, InputError, RunError, did_you_mean
from estimator_cls.support.outputs import writing
from estimator_cls.support.parameters import Parameter, parameters_of
from estimator_cls.support.terminal import as_command, log_to_stderr
from estimator_cls.support.urls import Location, as_location, as_url, with_urls

__all__ = ["STDOUT", "Command", "stop_signal"]

STDOUT = "-"
# The parameters of an API function that a command fills from its config, and not from one flag.
_CONFIG_PARAMETERS = ("data", "config", "settings")
# In every command, these name what it writes.
_OUTPUT_FLAGS = ("output", "json", "junit", "tensorboard", "push_to")
_DEFINE: dict[type, Callable[..., object]] = {
    str: flags.DEFINE_string,
    int: flags.DEFINE_integer,
    float: flags.DEFINE_float,
    bool: flags.DEFINE_bool,
    list: flags.DEFINE_list,
    tuple: flags.DEFINE_multi_string,
}


class Command:
    """A command's flags, help and exit status. Read a parsed value as `command.flags.NAME`.

    A flag that stands for a parameter of the command's API function is declared there alone: see
    `flags_from` and `options_for`. Each command has its own flags, so that several can be
    imported into one process.
    """

    def __init__(self, name: str, description: str, arguments: str = "") -> None:
        """`arguments` names, for the help, those that it takes without a flag."""
        self.name = name
        self._usage = f"{name} {arguments}".strip()
        # Their values, once they are parsed.
        self.arguments: list[str] = []
        self.description = description
        self.flags = flags.FlagValues()
        # Flags that it lacks, each with what to use in its place.
        self.replacements: dict[str, str] = {}
        self._config_keys: dict[str, str] = {}
        self._may_be_bare: set[str] = set()
        # By parameter, the flags that have another name.
        self._renamed: dict[str, str] = {}

    def flag(self, name: str, kind: type, default: object, help: str, **bounds: float) -> None:
        """Add a flag. A `list` has commas between its items, and a `tuple` may be repeated."""
        if kind is int:
            bounds = {"upper_bound": LARGEST_INTEGER, **bounds}
        _DEFINE[kind](name, default, help, flag_values=self.flags, **bounds)

    def flags_from(
        self,
        function: Callable[..., object],
        *,
        skip: Collection[str] = (),
        renamed: Mapping[str, str] | None = None,
    ) -> None:
        """Add a flag for each parameter of `function` that has none yet.

        The flag has the parameter's type and default. Its help is the docstring's description,
        up to a sentence that starts with "In Python".

        Args:
            function: A function of the API.
            skip: Parameters that get no flag.
            renamed: By parameter, a flag's name that differs from it.
        """
        self._renamed |= renamed or {}
        parameters = parameters_of(function)
        flag_names = {parameter.name: self._flag_name(parameter) for parameter in parameters}
        for parameter in parameters:
            name = flag_names[parameter.name]
            if parameter.name in (*_CONFIG_PARAMETERS, *skip) or name in self.flags:
                continue
            help = _as_flag_help(parameter.description, flag_names)
            if parameter.default is True:
                help += f" --no{name} turns that off."
            if parameter.is_list:
                help += " Put commas between several."
            kind = list if parameter.is_list else parameter.value_type
            self.flag(name, kind, parameter.default, help)

    def options_for(self, function: Callable[..., object]) -> dict[str, Any]:
        """Return the keyword arguments that the parsed flags give to `function`, with `config`."""
        options: dict[str, Any] = {}
        parameters = parameters_of(function)
        for parameter in parameters:
            name = self._flag_name(parameter)
            if name in self.flags and name != "config" and name not in self._config_keys:
                options[parameter.name] = self._value_for(parameter)
        if any(parameter.name == "config" for parameter in parameters):
            options["config"] = self.load_config()
        return options

    def _flag_name(self, parameter: Parameter) -> str:
        return self._renamed.get(parameter.name, parameter.name)

    def _value_for(self, parameter: Parameter) -> object:
        flag = self.flags[self._flag_name(parameter)]
        if parameter.is_required and flag.value in (None, ""):
            raise InputError(f"Give --{flag.name}. {flag.help}")
        if not (parameter.is_list and parameter.value_type is int and flag.value):
            return flag.value
        try:
            return [int(item) for item in flag.value]
        except ValueError:
            message = f"--{flag.name} takes whole numbers with commas between: 1,3,5."
            raise InputError(message) from None

    def config_flag(
        self, name: str, key: str, help: str, *, boolean: bool = False, repeated: bool = False
    ) -> None:
        """Add a flag that sets the config key `key`, which also validates it."""
        self.flag(name, bool if boolean else tuple if repeated else str, None, help)
        self._config_keys[name] = key

    def config_sources(self) -> None:
        """Add --config, --set and --cache_dir."""
        self.flag("config", str, None, "A YAML or JSON config file.")
        self.flag("set", tuple, [], "section.key=value; may be repeated.")
        self.config_flag("cache_dir", "project.cache_dir", "The cache folder that runs share.")

    def data_flags(self) -> None:
        """Add --data and its companions, with --config, --set and --cache_dir."""
        self.config_flag(
            "data",
            "data.path",
            "A folder or an archive as it was published, or a table of labels, Parquet or "
            "TFRecords (a file or a quoted glob). `describe` says how it is read.",
        )
        self.config_flag(
            "pattern",
            "data.pattern",
            "Selects the images by their paths within --data, and names the label, split or group "
            "in them, as in '{split}/{label}/*.jpg'. May be repeated.",
            repeated=True,
        )
        self.config_flag(
            "good", "data.good", "The class of sound parts. All others count as `defective`."
        )
        self.config_flag("image_root", "data.image_root", "Where a table's images lie.")
        self.config_flag("strict", "data.strict", "Stop at a bad file or record.", boolean=True)
        self.config_sources()

    def decision_flags(self) -> None:
        """Add the flags that set a target, and the rate of `unknown`."""
        for name, help in (
            (
                "target_recall",
                "The share of --positive images to catch; if multi-label, also CLASS=0.9.",
            ),
            ("target_precision", "The share of the alarms that must be right, likewise."),
            ("false_alarm_rate", "The share of the others to flag. Default with --good: 0.05."),
            ("positive", "A class that the target is about; may be repeated."),
        ):
            self.config_flag(name, f"decision.{name}", help, repeated=True)
        rate = (
            "The share of ordinary images to call unknown; 0 turns that off. "
            "Default: the run's own, or 0.05."
        )
        self.config_flag("unknown_rate", "decision.unknown_rate", rate)

    def gpu_flag(self, default: str = "the first GPU, if any") -> None:
        """Add --gpu, for a command that uses at most one."""
        self.config_flag("gpu", "session.gpu", f"0, or none. Default: {default}.")

    def output_flag(self, name: str, help: str) -> None:
        """Add a flag that names a file, and is `STDOUT` when it is given bare."""
        self.flag(name, str, None, help)
        self._may_be_bare.add(f"--{name}")

    def load_config(self) -> Config:
        """The config that the parsed flags describe. It becomes the process-wide default."""
        given = {
            key: self.flags[name].value
            for name, key in self._config_keys.items()
            if self.flags[name].value is not None
        }
        file, sets = (self.flags.config, self.flags.set) if "set" in self.flags else (None, ())
        config = load_config(file, sets, given)
        config.make_default()
        return config

    def entry_point(self, action: Callable[[], int | None]) -> Callable[..., int]:
        """Decorate `action`, so that it runs after the flags are parsed and gives a status."""

        def main(argv: Sequence[str] | None = None) -> int:
            """Run the command with `argv`, or the program's arguments. Return its exit status."""
            return self._run(action, list(sys.argv[1:] if argv is None else argv))

        return main

    def _run(self, action: Callable[[], int | None], arguments: list[str]) -> int:
        if {"-h", "-help", "--help", "--helpfull"} & set(arguments):
            print(self._help())
            return 0
        log_to_stderr()
        if isinstance(sys.stdout, io.TextIOWrapper):  # A class's name may not suit the locale.
            sys.stdout.reconfigure(errors="backslashreplace")
        try:
            self._parse(arguments)
            with as_command(), writing(*self._output_paths()):
                return action() or 0
        except ChoiceError as error:
            command = ["estimator-cls", self.name, *arguments]
            status = _fail(error.worded(lambda choice: shlex.join([*command, *choice.flags])), 2)
            flags_chosen = _ask_for_flags(error)
            return self._run(action, [*arguments, *flags_chosen]) if flags_chosen else status
        except InputError as error:
            return _fail(str(error), 2)
        except RunError as error:
            return _fail(str(error), 1)
        except BrokenPipeError:
            # The reader has gone, as `head` does. Python would complain again when it exits.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 1
        except OSError as error:
            place = f"{error.filename}: " if error.filename else ""
            remedy = "Check the path, its permissions and the free space."
            return _fail(f"{place}{error.strerror or error}. {remedy}", 1)
        except MemoryError:
            return _fail("Out of memory. Lower --batch_size or data.threads, or free some.", 1)
        except KeyboardInterrupt:
            print("Interrupted.", file=sys.stderr)
            return 130

    def _output_paths(self) -> list[Location]:
        flags_by_path: dict[Location, str] = {}
        for name in (name for name in _OUTPUT_FLAGS if name in self.flags):
            given = self.flags[name].value
            for value in given if isinstance(given, list) else [given]:
                if not value or value == STDOUT or (name, value) == ("tensorboard", "none"):
                    continue
                path = as_location(as_url(value) or os.path.abspath(os.path.expanduser(value)))
                other = flags_by_path.setdefault(path, name)
                if other != name:
                    raise InputError(f"--{other} and --{name} are both {value}. Change one.")
        return list(flags_by_path)

    def _parse(self, arguments: list[str]) -> None:
        see_help = f" See `estimator-cls {self.name} --help`."
        self.flags.unparse_flags()
        arguments = [  # absl has no flags whose value is optional.
            f"{word}={STDOUT}" if word in self._may_be_bare and after.startswith("--") else word
            for word, after in itertools.pairwise([*arguments, "--"])
        ]
        try:
            _, *self.arguments = self.flags([self.name, *arguments])
        except flags.UnrecognizedFlagError as error:
            hint = self._instead_of(error.flagname)
            raise InputError(f"Unknown flag --{error.flagname}.{hint or see_help}") from error
        except flags.Error as error:
            raise InputError(f"{str(error).rstrip('.')}.{see_help}") from error
        if self.arguments and self._usage == self.name:
            stray = self.arguments[0]
            raise InputError(f"Unexpected argument {stray!r}: values follow a flag.{see_help}")

    def _instead_of(self, flag: str) -> str:
        """Suggest what to use in place of an unknown flag, or return "" if nothing is near."""
        keys = [key for key in flatten(Config()) if key.rpartition(".")[2] == flag]
        setting = f"--set {keys[0]}=" if len(keys) == 1 and "set" in self.flags else None
        if replacement := self.replacements.get(flag, setting):
            return f" Use {replacement}{'VALUE' if replacement.endswith('=') else ''}."
        return did_you_mean(f"--{flag}", [f"--{name}" for name in self.flags])

    def flag_help(self) -> dict[str, str]:
        """Word each flag's help with its default, by the flag's name."""
        texts = {}
        for name in self.flags:
            flag = self.flags[name]
            texts[name] = flag.help.split(";\n")[0]  # absl appends a note to repeatable flags.
            if flag.default not in (None, False, [], ""):
                values = flag.default if isinstance(flag.default, list) else [flag.default]
                texts[name] += f" Default: {', '.join(map(str, values))}."
        return texts

    def _help(self) -> str:
        width = max(map(len, self.flags), default=0) + 6
        lines = [f"usage: estimator-cls {self._usage} [flags]", "", self.description.strip(), ""]
        for name, text in self.flag_help().items():
            lines += textwrap.wrap(
                text, 100, initial_indent=f"  --{name}".ljust(width), subsequent_indent=" " * width
            )
        return "\n".join(lines)


@contextlib.contextmanager
def stop_signal() -> Iterator[threading.Event]:
    """The first SIGTERM or SIGINT sets the event; a second one ends the process at once."""
    stop = threading.Event()

    def handle(number: int, frame: object) -> None:
        for other in previous:
            signal.signal(other, signal.SIG_DFL)
        # From another thread, because the interrupted one may hold the event's lock.
        threading.Thread(target=stop.set).start()

    previous = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)}
    for number in previous:
        signal.signal(number, handle)
    try:
        yield stop
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _as_flag_help(description: str, flag_names: Mapping[str, str]) -> str:
    """Reword a parameter's description for the command line, where `name` is --name."""
    text = description.partition(" In Python")[0]
    for parameter, flag in flag_names.items():
        text = text.replace(f"`{parameter}`", f"--{flag}")
    return re.sub(r'"(\S+)"', r"\1", text)


def _ask_for_flags(error: ChoiceError) -> Sequence[str]:
    """Have the user pick a choice, if there is a terminal. No flags means that they did not."""
    choices = {str(number): choice for number, choice in enumerate(error.choices, 1)}
    while sys.stdin and sys.stdin.isatty() and sys.stderr.isatty():
        print("\nType a number to go on with it, or Enter to stop: ", end="", file=sys.stderr)
        try:
            answer = input().strip().rstrip(".")
        except (EOFError, KeyboardInterrupt):
            break
        if answer in choices or not answer:
            return choices[answer].flags if answer else ()
    return ()


def _fail(message: str, status: int) -> int:
    print(f"Error: {with_urls(message)}", file=sys.stderr)
    return status
