"""How the state is laid out: mirrors, fewer bits, packs and the master copy."""
