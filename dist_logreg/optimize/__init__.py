"""The objective, and the solvers that minimize it in any layout.

`minimize.minimize_objective` is the entry point. The textbook's formulas are in these functions:

    z = Σⱼ Xⱼθⱼ       objective.Objective.matvec
    h − y             loss_kernels.evaluate_binary
    Σ (h − y)x        objective.Objective.rmatvec
    θ ← θ − α∇J       solvers.gradient_descent.take_gradient_step

If the blocks hold full rows, `BlockMatrix.run_fused_pass` computes both products in one read of X.

Throughout the package, n counts rows, d counts columns, and K counts outputs: 1 for two classes,
and otherwise the number of classes. g is the gradient, H the Hessian, and M a preconditioner that
approximates H. The decrement gᵀM⁻¹g estimates twice the optimality gap.
"""
