"""The running controller. It is the only package that asks a driver to create or delete a disk."""
