"""The errors that this package raises on purpose."""


class ScannerError(Exception):
    """A failure whose message is meant for the operator."""


class ConfigError(ScannerError, ValueError):
    """An argument, option or input file that cannot be used."""


class ClosedError(ScannerError):
    """The scanner has been closed."""


class KernelError(ScannerError, OSError):
    """The kernel refused something that a scanner needs, such as a descriptor."""
