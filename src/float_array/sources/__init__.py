"""Where an array's values come from: the `Source` contract, its kinds, and how they are read."""
