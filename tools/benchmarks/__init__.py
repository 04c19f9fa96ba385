"""The benchmarks behind the docs' tables. `python -m tools.benchmarks --help` says how to run them.

A benchmark is a module of `cases/` with a generator `measure(run)`. It takes a `harness.Run`, and
yields rows: the name of a table, and then the text of each cell. In the docs, that table follows a
line `<!-- measured: NAME -->`. Each table belongs to one benchmark. `headline.py` says which
rows the README sums up.
"""
