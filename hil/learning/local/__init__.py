"""Local training: a loop trainer and a stacked trainer that give the same updates, and the selection between them."""
