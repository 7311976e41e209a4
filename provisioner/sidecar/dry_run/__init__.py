"""`--dry-run`: says what the sidecar would do, beside another sidecar that does the work.

Nothing here decides whether to write. It is given a ReadOnlyClient and a ReadOnlyDriver, which cannot, and it has no
election, journal or event recorder.
"""
