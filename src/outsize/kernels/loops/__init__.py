"""The kernels' source, in Numba's subset of Python or, for volumes, in that of `emitter`.

A task is `task(job, part, parts) -> flags`. One that depends on a table's dtype and width is built
by a function of its `Layout`. Tasks neither allocate nor raise, so their code needs no runtime.
"""
