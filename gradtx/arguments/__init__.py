"""The arguments of constructors: their checks, their record and their help text."""
