"""Every failure that a user can meet. The message names the cause and the next step."""

from collections.abc import Sequence


class BtdsecError(Exception):
    """The base of all errors that btdsec raises on purpose."""


class InputError(BtdsecError):
    """A file or a setting is missing, damaged or ambiguous."""


class UnsupportedError(BtdsecError):
    """The binary uses a format, an instruction or a computation that cannot be recovered."""


class SpecialCaseError(UnsupportedError):
    """The code treats some inputs or elements unlike the rest, as a hidden trigger does.

    Each of `cases` gives the `address` of the code, its `condition`, and the `elements` that it touches.
    """

    def __init__(self, message: str, cases: Sequence[dict[str, str]] = ()) -> None:
        super().__init__(message)
        self.cases = list(cases)


class StateError(UnsupportedError):
    """The outputs depend on earlier calls, so no function of one input describes the binary."""


class LimitError(BtdsecError):
    """A stated limit of size, nesting, memory or time was passed."""


class RunError(BtdsecError):
    """The binary crashed, or could not be run under confinement."""


class VerificationError(BtdsecError):
    """The recovered network and the binary disagree."""


class UnconfinableError(RunError):
    """This host cannot confine a child process."""
