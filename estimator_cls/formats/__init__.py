"""The formats that a model is exported in. Each record converts, describes and runs its files.

To add one, subclass `record.FileFormat` in a new file here, and list it in `registry.py`.
"""
