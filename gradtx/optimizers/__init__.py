"""Named optimizers. Each is a composition and nothing else.

Arguments that many share:
    learning_rate: The size of the step.
    b1, b2: How much of the first and of the second moment is kept at each step.
    eps, eps_root: Added to the denominator, outside and inside its square root.
    weight_decay, mask: Each selected weight shrinks by learning_rate · weight_decay per step.
    mu_dtype, accumulator_dtype: A 16-bit dtype stores the momentum as `compress` does.
    nesterov: Steps by where the momentum is heading, not by where it is.
"""
