"""The write-ahead record of CreateVolume calls."""
