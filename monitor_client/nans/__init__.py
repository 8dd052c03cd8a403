"""``trace_nans`` finds the line at which a step's NaN or infinity began.

1. ``wrapper`` tests the outputs of each call. ``invocation`` traces the call to a jaxpr, and
   ``dataflow`` reads from that which outputs only pass an input on, and which input is the step.
2. ``capture`` brings the inputs of a call that failed to the host, and stores them.
3. ``replay`` runs the jaxpr on them again, on another thread, and follows the bad value back.
4. ``explanation`` puts what it found into words, with advice.
"""
