"""Imported by the fork server, so that each worker starts with the task modules loaded."""

import gc

from dist_logreg.distributed.local_cluster.process import import_task_modules, initialize_numba

import_task_modules()
initialize_numba()
gc.freeze()
