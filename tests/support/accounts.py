"""A second account of this machine, for the tests of what keeps other users out."""

import os

import pytest

NOBODY = 65534
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")
