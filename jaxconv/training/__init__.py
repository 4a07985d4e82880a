"""From settings and a data set to a finished run folder."""
