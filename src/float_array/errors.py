"""The exceptions that the library raises.

Each class also inherits from the matching built-in exception, so `except ValueError` catches a
`ShapeError`, for example.
"""


class FloatArrayError(Exception):
    """The base class of all the exceptions that float-array defines."""


class ShapeError(FloatArrayError, ValueError):
    """A shape, a chunk layout or a set of tensor names differs from the one that is required.

    This is also a `ValueError`.
    """


class DTypeError(FloatArrayError, TypeError):
    """A dtype is unknown or unsupported, or an argument has a type that the call cannot use.

    This is also a `TypeError`.
    """


class FormatError(FloatArrayError, ValueError):
    """A file is truncated or corrupt, or does not follow a format that the library can read.

    This is also a `ValueError`.
    """


class DonatedError(FloatArrayError, RuntimeError):
    """An array was used after `allow_inplace` donated its memory to an op.

    This is also a `RuntimeError`.
    """


class PendingError(FloatArrayError, RuntimeError):
    """A pending result can never be computed, or blocking on it would deadlock.

    For example, its writer was dropped, or it needs the event loop that the caller is running in.
    This is also a `RuntimeError`.
    """


class RangeError(FloatArrayError, OverflowError):
    """A value cannot be represented in the dtype that it was being cast to.

    This is also an `OverflowError`.
    """


class NoGradientError(FloatArrayError, NotImplementedError):
    """A gradient was requested through an op that has no gradient rule.

    This is also a `NotImplementedError`.
    """
