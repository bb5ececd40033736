"""Approximate Hessians. They affect how fast a fit converges, but not its optimum.

`preconditioner` defines the interface, which `smooth` and `proximal` implement. `config` gives
the cost of each approximation, and `schedule` decides when L-BFGS builds which one.
"""
