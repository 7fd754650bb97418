"""Works on what runs have left behind: it averages checkpoints, and compares runs.

`average` checks the checkpoints and writes their mean, which `mean` computes. For a comparison,
`runs` reads each run's files, `curves` puts its rows and its ancestors' on common axes, and `table`
and `plot` show them. A comparison does not import torch, so that it starts at once.
"""
