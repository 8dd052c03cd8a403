"""Line charts: one number for each row, against its step or its time."""
