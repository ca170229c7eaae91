"""Every private name of TensorFlow and Keras that the project uses, and every patch.

Each has its reason here, and a test in `tests/compat` that fails when an upgrade breaks it.
"""
