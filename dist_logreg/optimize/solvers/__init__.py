"""One module for each algorithm, around the shared loop in `loop`.

Solvers use only `Objective` and `Coordinator`, so each is written once for all layouts and
backends. To add one, implement `interface.Solver.iterate` and list it in `registry.SOLVERS`.
"""
