"""The two ways in which an emulation stops: the kernel is wrong, or the emulator cannot tell."""


class Fault(Exception):
    """The kernel did something that is undefined, traps or hangs on a card."""


class Unsupported(NotImplementedError):
    """The kernel uses something that the emulator does not model."""
