"""Takes a run's rows to the server: backlog, queue, writer, spool, sender.

A JAX callback puts its ``packed`` rows in the ``queue`` itself. A call from Python leaves its
arrays in the ``backlog`` until the device has computed them. The ``recorder`` owns all five.
"""
