"""The two places where a store can lie: a folder on a disk, and an S3 bucket."""
