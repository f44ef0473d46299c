# Evaluates every checkpoint that the config names. The default config is configs/config.yaml.
include: "workflow/Snakefile"
