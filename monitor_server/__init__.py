"""The jax-monitor server. Its public interface is the command line and the HTTP routes."""
