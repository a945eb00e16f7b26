"""Text that a model passes in. Triton takes bytes wherever it takes a string, and BYTES tensors hold bytes."""


def read_name(given: object) -> str:
    if type(given) is str and given.isascii():
        return given
    if isinstance(given, bytes | bytearray):
        return given.decode(errors="replace")
    if not isinstance(given, str):
        raise TypeError(f"A name must be str or bytes, not {type(given).__name__}.")
    return given.encode(errors="replace").decode()  # A lone surrogate could not be sent.


def read_text(given: object) -> str:
    """Read a message or an id. Unlike a name, it may be any object that can be printed."""
    if given is None:
        raise TypeError("Expected some text, but got None.")
    return read_name(given if isinstance(given, bytes | bytearray) else str(given))
