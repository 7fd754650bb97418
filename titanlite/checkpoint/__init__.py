"""Writes checkpoints and reads them, in a local folder or in a bucket.

`format` defines the files of one checkpoint, and `store` finds the checkpoints in a folder.
`saver` writes one from all ranks, and `folder` makes it appear, and removes old ones, in a way that
is safe against a kill. `location` hides whether the files are local. Which checkpoint a launch
resumes from is decided in run/resume.py.
"""
