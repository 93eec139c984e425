"""Named optimizers. Each is a composition and nothing else."""
