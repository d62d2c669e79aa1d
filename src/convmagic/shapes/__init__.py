"""A conv whose input and filter do not go together.

`frames` reads it from a live error and `messages` from a log. Both give a `mismatch.Mismatch`, for `advice` and `view`.
"""
