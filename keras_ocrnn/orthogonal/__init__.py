"""From a skew matrix to an orthogonal one."""
