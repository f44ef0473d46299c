# Snakemake loads this by itself, and it overrides --profile: keep site settings out of it.
# Parallel jobs on one machine each take their own GPUs.

keep-going: true
# Only for jobs that are killed. Each attempt asks for more memory and time, and redoes nothing.
retries: 2
# The default scheduler starts a solver for every decision.
scheduler: greedy
# ckpteval locks the output itself, and knows by content what is outdated.
nolock: true
rerun-incomplete: true
rerun-triggers: mtime
drop-metadata: true
quiet: [host, reason, progress]
