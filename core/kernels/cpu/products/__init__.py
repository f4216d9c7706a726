"""Products with packed weights, and rows read back from them.

Each lane of a vector holds one output, and adds its terms in column order. Nothing is summed across lanes, so neither
a tile's shape nor the rows that share it can reach a row's bits.
"""
