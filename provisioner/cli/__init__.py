"""The command line. Each command's file parses its flags, calls the package that does the work, and prints."""
