"""The kernels' Numba source. It is imported only to compile them; `library` loads the result.

Every sum runs in an order that depends on the model's sizes and on absolute positions alone. Nothing here
allocates, raises or calls Python, and memory is addressed in bytes.
"""
