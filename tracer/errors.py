"""Every failure that a user can meet. The message names the cause and the next step."""


class BtdsecError(Exception):
    """The base of all errors that btdsec raises on purpose."""


class InputError(BtdsecError):
    """A file or a setting is missing, damaged or ambiguous."""


class UnsupportedError(BtdsecError):
    """The binary uses a format, an instruction or a computation that cannot be recovered."""


class LimitError(BtdsecError):
    """A stated limit of size, nesting, memory or time was passed."""


class RunError(BtdsecError):
    """The binary crashed, or could not be run under confinement."""


class VerificationError(BtdsecError):
    """The recovered network and the binary disagree."""
