"""Restore files into files: many of them, large ones, and on many machines.

`run.run_batch` is the entry. It makes a `plan` of the tasks, measures each `series` once, hands
the tasks to the `executor`, here or on a `cluster`, and yields a `report` of their progress.
"""
