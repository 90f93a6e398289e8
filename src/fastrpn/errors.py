"""The errors that fastrpn raises on purpose."""


class InputError(ValueError):
    """Something the user supplied cannot be used. The message names it and the cause."""


class DivergedError(FloatingPointError):
    """The network produced NaN or infinity in training."""
