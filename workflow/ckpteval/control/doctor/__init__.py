"""`ckpteval doctor`: sends one job that checks the site, and prints what it finds."""
