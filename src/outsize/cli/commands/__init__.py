"""One file per command, named after it, with a function `command`.

Every file here is imported for `outsize --help`, so each imports what is slow inside `command`.
"""
