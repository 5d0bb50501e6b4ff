"""Special functions, exact draws, quadrature and prefix sums. Nothing here knows about random measures."""
