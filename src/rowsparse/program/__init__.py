"""Row programs, the intermediate representation in which arithmetic is written for all backends.

A row program is the body of a loop over rows. Each backend renders it as a kernel.
"""
