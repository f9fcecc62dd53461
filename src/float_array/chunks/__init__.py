"""Arrays that are read or computed piece by piece."""
