"""The router's view of the workers, and the queueing, placement and recovery of jobs and media tasks on them."""
