# GPU count and model, partition, account, QOS, memory and time are set under `resources:` in
# your config file. This profile says only how Snakemake talks to Slurm.

executor: slurm
# The most jobs in the queue at once. Override it with --jobs N.
jobs: 8
# Not every site has sacct.
slurm-status-command: squeue
slurm-init-seconds-before-status-checks: 5
# A network file system may show a job's files late.
latency-wait: 90
