"""ADALM-Pluto radios, through pyadi-iio and libiio 0.x."""
