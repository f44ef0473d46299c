"""Has a judge grade stored outputs. A local judge runs in a job, and a URL's on the controller."""
