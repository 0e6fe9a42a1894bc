"""Models of a Pluto's hardware and of its Linux driver's IIO devices."""
