"""Results for the eye: report.html, and figures."""
