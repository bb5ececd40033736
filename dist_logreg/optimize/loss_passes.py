"""The passes over one shard's rows that `Objective` queues."""

import numpy as np

from dist_logreg._utils.thread_pool import get_thread_slices, parallel_map
from dist_logreg.io.labels import Targets
from dist_logreg.linalg.block_matrix import BlockMatrix
from dist_logreg.optimize.losses import Loss
from dist_logreg.optimize.vectors import add_scaled


def evaluate_loss(
    products: np.ndarray, has_offset: bool, targets: Targets, loss: Loss
) -> tuple[np.ndarray, float, np.ndarray]:
    logits = products if has_offset else targets.add_offset(products)
    residuals = np.empty_like(logits)
    return logits, loss.evaluate_rows(logits, targets, residuals), residuals


def evaluate_losses_between(
    start: np.ndarray, end: np.ndarray, fractions: np.ndarray, targets: Targets, loss: Loss
) -> np.ndarray:
    def evaluate_slice(row_slice: slice) -> list[float]:
        logits = start[row_slice]
        change, residuals = end[row_slice] - logits, np.empty_like(logits)
        return [
            loss.evaluate_rows(add_scaled(logits, fraction, change), targets, residuals, row_slice)
            for fraction in fractions
        ]

    row_slices = get_thread_slices(len(start), start.size * len(fractions))
    return np.sum(parallel_map(evaluate_slice, row_slices), axis=0)


def run_fused_loss(
    block: BlockMatrix, theta: np.ndarray, targets: Targets, loss: Loss
) -> tuple[np.ndarray, float, np.ndarray]:
    """Return one block's logits, loss and Σ (h − y)x, from a single read of its rows."""
    return block.run_fused_pass(theta, targets.offset, loss.bind_targets(targets))


def run_fused_hessian_product(
    block: BlockMatrix, step: np.ndarray, curvature: np.ndarray, loss: Loss
) -> np.ndarray:
    return block.run_fused_pass(step, None, loss.bind_curvature(curvature))[2]
