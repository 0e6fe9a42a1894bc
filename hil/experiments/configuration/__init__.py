"""An experiment's settings, and the checks that they and the user's code are unchanged on resume."""
