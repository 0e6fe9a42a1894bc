"""The analysis of a survey, for the terminal and as a page."""
