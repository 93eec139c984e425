"""The pair, the combinators, and the lifting of one-array rules to trees."""
