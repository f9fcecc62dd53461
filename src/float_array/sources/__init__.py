"""Where values come from: the contract `Source`, its kinds, and how they are read."""
