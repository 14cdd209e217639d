"""The one compiled module. It only makes the drop-ins faster, so without a C compiler it is left out."""

import numpy
from setuptools import Extension, setup

rows = Extension("raypack.compat._rows", ["raypack/compat/_rows.c"], include_dirs=[numpy.get_include()], optional=True)
setup(ext_modules=[rows])
