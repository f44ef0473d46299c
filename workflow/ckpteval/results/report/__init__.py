"""report.html, and the figures of `ckpteval plot`."""
