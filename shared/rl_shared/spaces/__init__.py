"""Gymnasium spaces: as plain data, as text, and as the flat arrays that the wire and the model use.

May import: no other folder.
"""
