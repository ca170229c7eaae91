"""The earlier name of `conversion.checked_file`, which tests/training/test_findings.py imports."""

import sys

from estimator_cls.conversion import checked_file

sys.modules[__name__] = checked_file
