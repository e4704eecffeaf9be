"""The longest that graphlog makes a job wait."""

CLOSE_SECONDS = 4.0  # for the exporters to finish when a recording ends
# For another thread to finish writing, after which the events are dropped and counted.
LOCK_SECONDS = 10.0
