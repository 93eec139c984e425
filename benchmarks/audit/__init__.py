"""What the H100 compiler makes of a step: bytes moved, kernels, memory and collectives."""
