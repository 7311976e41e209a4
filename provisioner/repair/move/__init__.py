"""`move`: gives claims a copy of their disk in another zone, or of another class."""
