"""The Identity and Controller services for Amazon EBS."""
