"""The modules that users build models from, and the conversion of PyTorch's own to those."""

from functools import partial

from rowsparse import old_pickles

# In release 0.1.0 this was the file that defined the tables, so its pickles look for them here.
__getattr__ = partial(old_pickles.look_up, __name__)
