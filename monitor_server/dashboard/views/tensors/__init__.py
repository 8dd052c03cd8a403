"""Heatmaps, histograms and images of a tensor."""
