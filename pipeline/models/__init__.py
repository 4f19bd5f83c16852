"""Models: loading, rendering, batch layouts, scoring, sampling and rewards."""
