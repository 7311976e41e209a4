"""Pure logic of where volumes may go and where they are."""
