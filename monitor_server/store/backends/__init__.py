"""A store lies in a folder on a disk or in an S3 bucket. This package reads and writes both."""
