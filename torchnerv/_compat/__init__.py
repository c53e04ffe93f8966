"""Every private name of torch or Lightning that torchnerv uses.

They can move in any release. So no other package touches one, and `tests/test_compat.py` checks
that each still does its job. Importing this loads torch alone.
"""
