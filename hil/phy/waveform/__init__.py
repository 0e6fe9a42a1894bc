"""The OFDM frame format, payload spreading and transmit-side equalization."""
