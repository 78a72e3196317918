"""Read a real sample's design and dispositions, to weight it or to base a simulation on it."""
