"""One file per command, named after it, with a function `command`.

A file may also have a `Command`, a subclass of Typer's, to parse its arguments in its own way.

Every file here is imported for `outsize --help`, so each imports what is slow inside `command`.
"""
