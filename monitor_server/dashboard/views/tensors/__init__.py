"""Computes heatmaps, histograms and images of a tensor."""
