"""The errors that the library raises. Each is also the built-in error that fits."""


class FloatArrayError(Exception):
    """The base of all our errors."""


class ShapeError(FloatArrayError, ValueError):
    """A shape, a layout or a set of names is not the one that was needed."""


class DTypeError(FloatArrayError, TypeError):
    """A dtype or a kind of object is not one that can be used here."""


class FormatError(FloatArrayError, ValueError):
    """A file is not what its format says that it must be."""


class DonatedError(FloatArrayError, RuntimeError):
    """An array was read after `allow_inplace` gave it up."""


class PendingError(FloatArrayError, RuntimeError):
    """A pending result can never arrive, or waiting for it here would hang."""


class RangeError(FloatArrayError, OverflowError):
    """A value has no counterpart in the type that it was to be rounded to."""


class NoGradientError(FloatArrayError, NotImplementedError):
    """A gradient had to pass through an op that has no rule for it."""
