"""The exporters that ship with graphlog.

They are found by entry point, as a third party's would be.
"""
