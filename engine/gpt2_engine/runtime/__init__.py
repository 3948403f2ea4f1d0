"""The one loop that runs every request: schedule, step, record."""
