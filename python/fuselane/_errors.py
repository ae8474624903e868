"""The exceptions. Each is also of the types that torch and NumPy raise for the same mistake."""


class FuselaneError(RuntimeError):
    """The base of fuselane's errors."""

    __module__ = "fuselane"


class TraceError(FuselaneError):
    """A strict function met something that it cannot fuse."""

    __module__ = "fuselane"


class ShapeError(FuselaneError, ValueError):
    """Shapes do not fit together."""

    __module__ = "fuselane"


class DimensionError(ShapeError, IndexError):
    """A reduction names a dimension that does not exist, or has no answer for an empty one."""


class BoundsError(FuselaneError, IndexError):
    """An index, an offset or a class is out of bounds."""

    __module__ = "fuselane"


class OrderError(FuselaneError, ValueError):
    """An index that must be sorted is not, or offsets decrease."""

    __module__ = "fuselane"


class DTypeError(FuselaneError, TypeError):
    """A type lacks an operation, or a result does not fit the type of its output."""

    __module__ = "fuselane"


class DeviceError(FuselaneError, ValueError):
    """Arrays are on different devices, or a device or its driver failed."""

    __module__ = "fuselane"


class OutputError(FuselaneError, ValueError):
    """An array cannot be written to."""

    __module__ = "fuselane"


class GradientError(FuselaneError):
    """A gradient cannot be computed."""

    __module__ = "fuselane"


class Unfusable(Exception):
    """Raised by the vocabulary, with a reason, to leave a call to the caller's library."""
