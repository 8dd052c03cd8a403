"""The part that knows JAX. It turns a call in the user's code into packed rows on the host.

``calls`` checks a call and binds the primitive in ``emit``. Its row then leaves JAX in one of four
ways: ``via_python``, ``via_callback``, ``via_loop_buffer`` or ``via_step_output``.
"""
