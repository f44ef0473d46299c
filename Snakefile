# Evaluates every checkpoint that the config names. The default config is configs/config.yaml.
include: "workflow/Snakefile"


workflow.default_target = "all"  # an included file cannot set it
