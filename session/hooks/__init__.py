"""The core's side of an application's hooks. `reviews.py` has the theory, and `activities/hooks/` calls the hooks."""
