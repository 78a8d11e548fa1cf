"""The record of calls and balances, on SQLite or PostgreSQL.

- `ledger`: opens a ledger. Its `Ledger` is async, and does the writing.
- `rounds`, `writer`: the gate's reads and commits, and how a call's row moves balances and totals.
- `reader`, `selection`, `balances`: the blocking reads that reports and metrics are made from.
- `live_runs`: what `serve` reads about the runs that are live.
- `run_states`: whether a run is paused, running or over.
- `top_ups`: the checks that every top-up passes.
- `tables`, `migrations`: the schema.
- `database`, `sqlite`, `postgres`: one interface, and the two databases behind it.
"""
